"""Pydantic models of the kinds that agents send, an instance of each, and Python's jsonschema as the judge."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator
from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, StringConstraints


class Colour(enum.Enum):
    RED = "red"
    ROSE = 'ro"sé 😀'
    SEVEN = 7
    HALF = 0.1


class Person(BaseModel):
    name: str = Field(min_length=2, max_length=12)
    age: int = Field(ge=0, lt=130)
    nickname: str | None = None
    colour: Colour = Field(Colour.RED, description="beside a reference")
    scores: list[Annotated[float, Field(gt=0, lt=1)]] = Field(min_length=1, max_length=3)
    größe: bool = False


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    value: int
    children: list["Tree"] = Field([], max_length=2)
    parent: "Tree | None" = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    barks: float = Field(ge=-2.5, le=1e6)
    kind: Literal["dog", "puppy"]


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    either: int | str | list[Cat] | None
    place: tuple[float, Literal[1, True, None], str]
    rest: tuple[int, ...] = ()


class Formats(BaseModel):
    model_config = ConfigDict(extra="forbid")
    day: datetime.date
    at: datetime.datetime
    span: datetime.timedelta
    id: uuid.UUID
    id4: UUID4
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address
    link: AnyUrl
    price: decimal.Decimal = Field(max_digits=5, decimal_places=2)


class Maps(BaseModel):
    counts: dict[str, Annotated[int, Field(multiple_of=7, gt=-30, le=100)]] = Field(min_length=1, max_length=2)
    by_letter: dict[Literal["a", "b"], bool]
    by_code: dict[Annotated[str, StringConstraints(pattern=r"^x\d$")], None]
    code: str = Field(pattern=r"^[A-Z]{2,}-\d+(\.[a-f]+)?$", max_length=7)
    anything: Any = None


INSTANCES: list[BaseModel] = [
    Person(name="Zoë 😀", age=129, scores=[0.5, 0.001], nickname='a "b"\\\n\t\x01/', colour=Colour.ROSE),
    Tree(value=-(2**63), children=[Tree(value=0), Tree(value=2**63 - 1, parent=Tree(value=10))]),
    Home(pet=Dog(barks=-2.5, kind="puppy"), either=[Cat()], place=(1.5e-07, None, ""), rest=(1, 2)),
    Formats(
        day=datetime.date(2000, 2, 29),
        at=datetime.datetime(2026, 12, 31, 23, 59, 1, 5, datetime.UTC),
        span=datetime.timedelta(days=3, hours=4, minutes=5),
        id=uuid.UUID(int=12345),
        id4=uuid.UUID(int=99, version=4),
        v4=ipaddress.IPv4Address("10.0.255.1"),
        v6=ipaddress.IPv6Address("fe80::1:a"),
        link=AnyUrl("https://me@example.com:8080/a%20b/?q=1#top"),
        price=decimal.Decimal("123.45"),
    ),
    Maps(counts={"a": -28, "": 98}, by_letter={"b": True}, by_code={"x1": None}, code="AB-1.ff", anything={"a": [{}]}),
]


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def check(schema: Any, text: str) -> None:
    value = json.loads(text, parse_constant=_no_constant)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no infinity, and no lone surrogate
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)


def tool(name: str, parameters: Any, strict: bool = True) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}
