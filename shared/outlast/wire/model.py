"""What every body that the API sends is."""

from pydantic import BaseModel


class Model(BaseModel, defer_build=True):
    pass  # a function sends few of them, and builds only those
