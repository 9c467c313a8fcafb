from outlast.engine.database import load_queries

SQL = load_queries("outlast.kinds")
