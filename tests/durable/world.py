"""What the tests' functions act on and return."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

import anyio
from pydantic import BaseModel, Field

from outlast import current_call

DAY = 24 * 3600


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Puppy(Dog):
    pass


@dataclass
class Order:
    id: str
    placed: datetime


class Invoice(BaseModel):
    due: int = Field(0, serialization_alias="amountDue")


class World:
    def __init__(self):
        self.did, self.keys = [], []

    def do(self, what):
        self.did.append(what)
        self.keys.append(current_call().key)
        return what


async def with_gather(branches):
    return await asyncio.gather(*(branch() for branch in branches), return_exceptions=True)


async def with_a_task_group(branches):
    async with asyncio.TaskGroup() as group:
        for branch in branches:
            group.create_task(branch())


async def with_anyio(branches):
    async with anyio.create_task_group() as group:
        for branch in branches:
            group.start_soon(branch)
