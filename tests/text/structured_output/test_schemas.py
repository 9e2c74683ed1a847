"""What schema generators write is enforced, and what cannot be is refused with its place."""

import datetime
import enum
import gc
import json
import threading
import time
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tandem.core.errors import RequestError
from tandem.text.structured_output import rewriting
from tandem.text.structured_output.grammar import json_rule
from tests.text.structured_output.walks import allows, grammar_of, walks

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER, STRING, BOOLEAN = ({"type": name} for name in ("integer", "string", "boolean"))
LOOKAHEAD = STRING | {"pattern": "^(?!x)[a-z]+$", "maxLength": 3}


def record(required=None, **properties):
    required = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def closed(required=None, **properties):
    return record(required, **properties) | {"additionalProperties": False}


def mapping(**keywords):
    return {"type": "object", "additionalProperties": BOOLEAN} | keywords


def number(kind="number", **bounds):
    return {"type": kind} | bounds


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(gt=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Shift = enum.Enum("Shift", {"day": "day", "night": "night"})


class Shelter(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(max_length=2)
    open: dict[Shift, bool] = {}
    visits: dict[datetime.date, int] = {}
    chips: dict[uuid.UUID, bool] = {}
    rooms: dict[Annotated[str, pydantic.StringConstraints(min_length=1, max_length=2)], int] = {}
    place: tuple[float, Annotated[float, pydantic.Field(gt=0, lt=1)]] = (0, 0.5)


# Each schema with values that it must allow, and values that it must not.
ENFORCED = {
    "int64": (
        number("integer", minimum=-(2**63), maximum=2**63 - 1),
        [0, -(9 * 10**18), 1234567890123456789],
        [2**63, -(2**63) - 1],
    ),
    "uint64": (number("integer", minimum=0, maximum=2**64 - 1), [0, 2**62 + 1], [-1, 2**64]),
    "past 2^53": (number("integer", minimum=2**53 + 1, maximum=2**53 + 7), [2**53 + 3], [2**53]),
    "float32": (number(minimum=-3.4028235e38, maximum=3.4028235e38), [-1.5, 10**15], [10**39]),
    "float64": (number(minimum=5e-324, maximum=1.7976931348623157e308), [0.001], [0, 10**309]),
    "open range": (number(exclusiveMinimum=0, exclusiveMaximum=1), [0.9, 0.999999], [0, 1, 1.0]),
    "decimals": (number(minimum=-1.75, maximum=0.25), [-1.7, 0.2, 0.25], [-1.8, 0.3]),
    "flags": (
        DRAFT_4 | number(minimum=1, maximum=2, exclusiveMinimum=True, exclusiveMaximum=False),
        [1.5, 2],
        [1],
    ),
    "int32 lengths": (STRING | {"minLength": 0, "maxLength": 2**63 - 1}, ["abc"], [1]),
    "tuple": (
        DRAFT_4 | {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        [[1, "a"], [1]],
        [["a"], [1, "a", 2]],
    ),
    "nullable": (STRING | {"nullable": True, "uniqueItems": True}, ["a"], [None]),
    "never": ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["a"]),
    "not": (STRING | {"not": {"enum": ["a", "a.c"]}}, ["", "a.", "abc", "a.cc"], ["a", "a.c"]),
    "one key": (
        closed([], a=BOOLEAN, b=BOOLEAN, c=BOOLEAN, d=INTEGER)
        | {"oneOf": [{"required": [key]} for key in "abc"]},
        [{"a": True}, {"c": False, "d": 1}],
        [{}, {"a": True, "b": True}],
    ),
    "open branches": (
        {"oneOf": [record(a=INTEGER), record(b=STRING), {"type": "null"}]},
        [{"a": 1}, {"b": "", "z": 1}, None],
        [{"a": 1, "b": ""}, {"b": "", "a": 1}],
    ),
    "optional branches": (
        {"oneOf": [closed([], a=INTEGER, c=INTEGER), closed([], b=STRING, c=INTEGER)]},
        [{"a": 1, "c": 1}, {"b": ""}],
        [{}, {"c": 1}],
    ),
    "lists": (
        {"oneOf": [{"type": "array", "items": INTEGER}, {"type": "array", "items": STRING}]},
        [[1, 2], ["a"]],
        [[]],
    ),
    "ranges": (
        {"oneOf": [number("integer", maximum=5), number("integer", minimum=3), {"const": 9}]},
        [2, 6, 10],
        [3, 5, 9],
    ),
    "formats": (
        {"oneOf": [STRING | {"format": "uuid"}, STRING | {"pattern": "^x+$"}]},
        ["xx", str(uuid.UUID(int=5))],
        ["y"],
    ),
    "titled constants": (
        {"oneOf": [{"const": index, "title": str(index)} for index in range(2000)]},
        [0, 1999],
        [2000],
    ),
    "if": (
        closed(["a"], a={"enum": ["x", "y"]}, b=INTEGER)
        | {"if": {"properties": {"a": {"const": "x"}}}, "then": {"required": ["b"]}},
        [{"a": "x", "b": 1}, {"a": "y"}],
        [{"a": "x"}],
    ),
    "dependency": (
        closed([], a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "unevaluated": (
        {"allOf": [record(a=INTEGER), record([], b=INTEGER)], "unevaluatedProperties": False},
        [{"a": 1, "b": 1}],
        [{"a": 1, "c": 1}],
    ),
    "key counts": (
        closed([], a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [{"b": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "key enum": (mapping(propertyNames={"enum": ["a", "b"]}), [{}, {"b": True}], [{"c": True}]),
    "key pattern": (
        mapping(propertyNames=STRING | {"pattern": "^[a-c]+$"}, properties={"z": BOOLEAN}),
        [{"ab": True}],
        [{"z": True}, {"ab": 1}],
    ),
    "pattern of a named key": (
        closed(a=INTEGER) | {"patternProperties": {"^a$": {"minimum": 3}}},
        [{"a": 3}],
        [{"a": 2}],
    ),
    "pattern of all keys": (mapping(patternProperties={"^": INTEGER}), [{"a": 1}], [{"a": True}]),
    "forbidden pattern": (mapping(patternProperties={"^a": False}), [{"b": True}], [{"ab": True}]),
    "overlapping patterns": (
        mapping(patternProperties={"^a": INTEGER, "b$": INTEGER}),
        [{"ab": 1, "cb": 1, "c": True}],
        [{"ab": True}],
    ),
    "JavaScript's patterns": (
        STRING | {"pattern": r"^{[[&&~]\<[\w-]}$"},
        ["{&<-}", "{[<a}"],
        ["{a<a}"],
    ),
    "anchors": (
        {"$id": "https://a.test/b", "$defs": {"c": INTEGER | {"$anchor": "d"}, "e/f": STRING}}
        | closed(a={"$ref": "#d"}, b={"$ref": "https://a.test/b#/$defs/e~1f"}),
        [{"a": 1, "b": ""}],
        [{"a": "", "b": ""}],
    ),
    "endless member": (
        closed([], a=INTEGER, b={"$ref": "#/$defs/b"})
        | {"$defs": {"b": record(b={"$ref": "#/$defs/b"})}},
        [{"a": 1}],
        [{"b": {}}],
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of `re`, about && in a class
@pytest.mark.parametrize("name", ENFORCED)
def test_walks_are_valid_and_ordinary_values_stay_possible(name):
    schema, good, bad = ENFORCED[name]
    grammar = grammar_of(json=schema)
    validator = jsonschema.validators.validator_for(schema)(
        schema, format_checker=jsonschema.FormatChecker()
    )
    for values, is_good in ((good, True), (bad, False)):
        for value in values:
            assert validator.is_valid(value) == allows(grammar, json.dumps(value)) == is_good, value
    for text in walks(grammar, 5 if name == "titled constants" else 30):
        validator.validate(json.loads(text))


def test_pydantic_reads_back_what_its_schema_allows():
    schema, kinds = Shelter.model_json_schema(), set()
    for text in walks(grammar_of(json=schema), 150):
        jsonschema.validate(json.loads(text), schema)
        kinds.update(pet.kind for pet in Shelter.model_validate_json(text).pets)
    assert kinds == {"cat", "dog", "wolf"}


def test_an_openapi_base_may_list_the_subtypes_that_include_it():
    def subtype(kind, **more):
        return {"allOf": [{"$ref": "#/$defs/Pet"}, record(kind={"const": kind}, **more)]}

    base = record(kind=STRING) | {"discriminator": {"propertyName": "kind"}}
    base["oneOf"] = [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]
    defs = {"Pet": base, "Cat": subtype("cat", lives=INTEGER), "Dog": subtype("dog")}
    texts = ['{"kind": "cat", "lives": 9}', '{"kind": "dog"}', '{"kind": "cat"}']
    for root, expected in (("Pet", [True, True, False]), ("Cat", [True, False, False])):
        grammar = grammar_of(json={"$defs": defs, "$ref": f"#/$defs/{root}"})
        assert [allows(grammar, text) for text in texts] == expected


@pytest.mark.parametrize(
    "rest", [{}, {"additionalProperties": STRING}, {"patternProperties": {"^é": INTEGER}}]
)
def test_an_escape_does_not_make_a_named_key_an_additional_one(rest):
    grammar = grammar_of(json=record([], é=INTEGER) | rest)
    texts = ['{"é": 1, "b": ""}', '{"é": ""}', r'{"\u00e9": ""}']
    assert [allows(grammar, text) for text in texts] == [True, False, False]


def test_objects_are_closed_on_request():
    schema = record(a=record(b=INTEGER), c={"type": "object"})
    texts = ['{"a": {"b": 1}, "c": {"z": 1}}', '{"a": {"b": 1, "z": 1}, "c": {}}']
    for is_closed in (False, True):
        grammar = grammar_of(json=schema, disable_additional_properties=is_closed)
        assert [allows(grammar, text) for text in texts] == [True, not is_closed]


# The schema of the property `x`, the error, and a value that a lenient rule allows for it.
REFUSED = [
    (LOOKAHEAD, r"x/pattern, the pattern '\^\(\?!x\).*lookahead", "xyz"),
    (STRING | {"pattern": r"(a)\1"}, "x/pattern, .*backreferences", "b"),
    (STRING | {"pattern": "(a"}, "x/pattern, .*unclosed group", "b"),
    (closed() | {"patternProperties": {"(?=a)": INTEGER}}, r"x/patternProperties/\(", {"a": 1}),
    (mapping(patternProperties={"^a": INTEGER, "b$": STRING}), r"b\$, a key can match", {"a": 1}),
    (mapping(propertyNames={"format": "email"}), "x/propertyNames, ", {"a": True}),
    ({"type": "array", "uniqueItems": True}, "x/uniqueItems, ", [1, 1]),
    ({"type": "array", "contains": INTEGER}, "x/contains, ", []),
    ({"oneOf": [INTEGER, number()]}, "x/oneOf/1, .*use anyOf", 1.5),
    (STRING | {"not": {"pattern": "a"}}, "x/not, ", "a"),
    ({"$ref": "#/$defs/gone"}, r"x/\$ref, .*not present", 1),
    ({"$ref": "#/properties/x"}, r"x/\$ref, .*back to itself", 1),
    ({"type": "str"}, "x/type, .*'str'", "a"),
    (STRING | {"maxLength": "3"}, "x/maxLength, '3' is not a number", "abcd"),
    ("string", "x, 'string' is not a schema", "a"),
    ({"const": 2**53 + 1}, "x/const, .*9007199254740993", 2**53 + 1),
    (number("integer", minimum=2**64), "x, the range has no number", 2**64),
    (number("integer", multipleOf=2**40), "x, multipleOf", 1),
    (mapping(minProperties=2), "x, minProperties is 2", {"a": True}),
    ({"pattern": "a?" * 1000, "enum": ["aa"]}, "x/pattern, 'a.*too complex", "aa"),
    (STRING | {"pattern": "(a|b)*a(a|b){300}", "maxLength": 999}, "x/pattern, .*too complex", "c"),
    ({"enum": []}, "x, no value fits", 1),
]


@pytest.mark.parametrize(("schema", "error", "value"), REFUSED)
def test_a_fault_is_refused_with_its_path_or_dropped_alone(schema, error, value):
    schema = closed(x=schema, y=INTEGER)
    with pytest.raises(RequestError, match=f"^structured_outputs .* at #/properties/.*{error}"):
        grammar_of(json=schema)
    with pytest.raises(RequestError, match=f"^tools .*{error}") as caught:
        json_rule(schema)
    assert caught.value.field == "tools"
    grammar = f"start: {json_rule(schema, lenient=True)}"
    assert allows(grammar, json.dumps({"x": value, "y": 1}))
    assert not allows(grammar, json.dumps({"x": value, "y": "a"}))


def test_a_dropped_pattern_leaves_the_strings_other_constraints():
    grammar = f"start: {json_rule(LOOKAHEAD, lenient=True)}"
    assert [allows(grammar, text) for text in ('"abc"', '"abcd"', "1")] == [True, False, False]


def test_a_definition_that_nothing_uses_is_no_fault():
    assert allows(grammar_of(json=INTEGER | {"$defs": {"a": LOOKAHEAD}}), "1")


def doubling(keyword):
    links = {str(i): {keyword: [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    return {"$defs": links | {"60": INTEGER}, "$ref": "#/$defs/0"}


HOSTILE = {
    "doubling": lambda: doubling("allOf"),
    "product": lambda: {
        "allOf": [{"anyOf": [record(**{f"{k}{i}": {}}) for k in "ab"]} for i in range(40)]
    },
    "pairs": lambda: {"oneOf": [record(**{f"k{i}": INTEGER}) for i in range(20_000)]},
    "patterns": lambda: {"patternProperties": {f"^{i}(a|b)*a.{{20}}$": {} for i in range(9000)}},
    "backtracking": lambda: {
        "pattern": "^(a+)+$",
        "enum": [f"{'a' * 50}{i}" for i in range(10**5)],
    },
    "long key": lambda: closed([], **{c * 10**5: {} for c in "abcdefghij"}) | {"minProperties": 5},
    "constants": lambda: {"enum": [{"a": index} for index in range(120_000)]},
    "long tuple": lambda: {"not": {"prefixItems": [INTEGER] * 50_000}},
}


@pytest.fixture
def no_collections():
    """The ingress puts off full collections too."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("name", HOSTILE)
@pytest.mark.serial  # a busy machine stretches even a pause's CPU time
def test_a_hostile_schema_is_refused_in_time_and_lets_other_threads_run(monkeypatch, name):
    monkeypatch.setattr(rewriting, "_SECONDS", 0.3)
    schema, errors = HOSTILE[name](), []

    def rewrite():
        began = time.thread_time()
        try:
            json_rule(schema)
        except RequestError as error:
            errors.append((error.message, time.thread_time() - began))

    # CPU time, since other processes may keep this one waiting.
    thread, longest, last = threading.Thread(target=rewrite), 0, time.process_time()
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        longest, last = max(longest, time.process_time() - last), time.process_time()
    [(message, seconds)] = errors
    assert "more than" in message and seconds < 1 and longest < 0.1


def test_a_lenient_rule_takes_one_of_as_any_of_when_that_is_too_much_work(monkeypatch):
    monkeypatch.setattr("tandem.text.structured_output.schema.evaluator._MAX_STEPS", 5000)
    schema = {"oneOf": [closed(**{f"k{i}": INTEGER}) for i in range(60)]}
    with pytest.raises(RequestError, match="5,000 steps"):
        json_rule(schema)
    grammar = f"start: {json_rule(schema, lenient=True)}"
    assert allows(grammar, '{"k7": 1}') and not allows(grammar, '{"k7": ""}')
