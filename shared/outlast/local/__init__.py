"""A whole deployment on one machine: stand-ins for API Gateway, Lambda and Scheduler around the real handlers."""
