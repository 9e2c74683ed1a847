"""Describes whichever Tandem is imported: its public names, and what it makes of saved files.

record.py runs this file as a script under a release, and the tests import it under today's code.
So it uses only what is public in every release, and imports nothing from tests/.
"""

import ast
import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import tomllib
import typing
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import typer
from pydantic import BaseModel

import tandem
import tandem.cli

ROOT = Path(tandem.__file__).parents[1]
SERVE_IMPORT_PATH = "tandem.cluster.application:build"
NO_MODEL = "/no/such/model"


def describe_interface():
    """All that is public and needs no server. `compare.find_losses` says how it is compared."""
    commands = describe_commands()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    makefile = (ROOT / "Makefile").read_text()
    return {
        "exports": {name: describe_object(getattr(tandem, name)) for name in tandem.__all__},
        "entry_points": {
            name: describe_object(resolve_name(path)) | {"path": path}
            for name, path in (project["scripts"] | {"serve": SERVE_IMPORT_PATH}).items()
        },
        "extras": sorted(project["optional-dependencies"]),
        "ray_settings": list_ray_settings(),
        "commands": commands,
        "variables": list_variables(commands),
        "config_keys": {
            "serve": list(read_settings("serve", NO_MODEL)),
            "train-mtp": list(read_settings("train-mtp", NO_MODEL, "--out", "head")),
            "LLM": list(capture_settings(lambda: tandem.LLM(NO_MODEL))),
        },
        "make": {
            "targets": sorted(re.findall(r"^([a-z][\w-]*):(?!=)", makefile, re.MULTILINE)),
            "variables": dict(re.findall(r"^(\w+) \?= ?(.*)", makefile, re.MULTILINE)),
        },
    }


def describe_object(value):
    if inspect.isclass(value):
        return describe_class(value)
    return describe_function(value) if inspect.isroutine(value) else {}


def describe_class(cls):
    own = [base for base in cls.__mro__ if is_tandems(base)]
    names = {name for base in own for name in vars(base)} | find_instance_attributes(own)
    fields = find_fields(cls)
    attributes = {
        name: describe_annotation(fields[name])
        if name in fields
        else describe_object(getattr(cls, name, None))
        for name in sorted(names | set(fields))
        if not name.startswith("_") and not hasattr(BaseModel, name)
    }
    has_constructor = fields or inspect.isfunction(cls.__init__)
    return {
        "bases": [
            b.__name__ for b in cls.__mro__[1:] if b.__module__ == "builtins" or is_export(b)
        ],
        "attributes": attributes,
        **(describe_parameters(cls) if has_constructor else {}),
    }


def find_fields(cls):
    """The annotation of each field of a dataclass, a named tuple or a pydantic model."""
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    return typing.get_type_hints(cls) if is_record else {}


def find_instance_attributes(classes):
    trees = (ast.parse(textwrap.dedent(inspect.getsource(cls))) for cls in classes)
    return {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def describe_function(function):
    returns = typing.get_type_hints(function).get("return")
    return describe_parameters(function) | describe_annotation(returns)


def describe_parameters(function):
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        parameters[parameter.name] = entry = {}
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            entry["position"] = position
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
    return {"parameters": parameters, "required": required}


def describe_annotation(annotation):
    """Of a class that users reach only through an export, they read the fields and properties."""
    if inspect.isclass(annotation) and is_tandems(annotation) and not is_export(annotation):
        properties = [key for key, value in vars(annotation).items() if isinstance(value, property)]
        names = [*find_fields(annotation), *properties]
        return {"fields": [name for name in names if not name.startswith("_")]}
    described = {}
    for argument in typing.get_args(annotation):
        described |= describe_annotation(argument)
    return described


def is_tandems(cls):
    return cls.__module__.startswith("tandem.")


def is_export(cls):
    return cls.__name__ in tandem.__all__


def describe_commands():
    [app] = (value for value in vars(tandem.cli).values() if isinstance(value, typer.Typer))
    commands = typer.main.get_command(app).commands
    return {name: describe_flags(command.params) for name, command in commands.items()}


def describe_flags(parameters):
    """A positional argument goes by its position, since users never type its name."""
    flags, required = {}, []
    arguments = [p for p in parameters if p.param_type_name == "argument"]
    for parameter in parameters:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter in arguments:
            names = [f"argument {arguments.index(parameter) + 1}"]
        variables = parameter.envvar or []
        details = {
            "aliases": names[1:],
            "choices": list_choices(parameter.type_descriptor.annotation),
            "variables": [variables] if isinstance(variables, str) else list(variables),
        }
        flags[names[0]] = entry = {key: value for key, value in details.items() if value}
        if parameter.required:
            required.append(names[0])
        else:
            entry["default"] = repr(parameter.default)
    return {"flags": flags, "required": required}


def list_choices(annotation):
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in list_choices(argument)]


def list_ray_settings():
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tandem.cluster.ray_settings", folder]
        output = subprocess.check_output(command, cwd=ROOT, env=inherited, text=True)
    return sorted(re.findall(r"^export (\w+)=", output, re.MULTILINE))


def list_variables(commands):
    """The TANDEM_* variables that flags, the source or the files of deploy/ read."""
    flags = (flag for command in commands.values() for flag in command["flags"].values())
    names = {name for flag in flags for name in flag.get("variables", ())}
    for folder, _, files in os.walk(ROOT / "tandem", followlinks=True):
        for path in (Path(folder, name) for name in files if name.endswith(".py")):
            names.update(re.findall(r'"(TANDEM_[A-Z_]+)"', path.read_text()))
    for path in filter(Path.is_file, (ROOT / "deploy").rglob("*")):
        names.update(re.findall(r"\$\{?(TANDEM_[A-Z_]+)", path.read_text()))
    return sorted(name for name in names if name.startswith("TANDEM_"))


class _Captured(BaseException):
    """Stops a command, and passes its handlers of errors."""


def capture_settings(start):
    """The settings that `start` would run with. It is stopped as soon as it has validated them."""
    validate = BaseModel.__init__

    def validate_and_stop(self, /, **values):
        validate(self, **values)
        if "model" in type(self).model_fields:
            raise _Captured(self.model_dump(mode="json"))

    try:
        with patch.object(BaseModel, "__init__", validate_and_stop):
            start()
    except _Captured as captured:
        return captured.args[0]
    raise AssertionError("it ended with no settings")


def read_settings(*arguments):
    """The settings of `tandem ARGUMENTS`, which would take its keys from the environment first."""
    with patch.object(sys, "argv", ["tandem", *map(str, arguments)]), patch.dict(os.environ):
        for name in ("TANDEM_API_KEY", "TANDEM_ADMIN_API_KEY"):
            os.environ.pop(name, None)
        return capture_settings(tandem.cli.main)


def run_head(model, head, prompts, max_tokens):
    """For each prompt: its greedy tokens, how many drafts of the head were accepted, and the
    smallest lead in logprob that a chosen token had over the next best."""
    llm = tandem.LLM(
        model,
        device="cpu",
        num_threads=1,
        num_blocks=16,
        speculative="mtp",
        mtp_weights=head,
        num_speculative_tokens=2,
        adaptive_speculation=False,
    )
    params = tandem.SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=2
    )
    runs = []
    for prompt in prompts:
        before = llm.draft_counts().accepted_tokens
        [output] = llm.generate(prompt, params)[0].outputs
        runs.append(
            {
                "prompt": prompt,
                "tokens": output.token_ids,
                "accepted_drafts": llm.draft_counts().accepted_tokens - before,
                "min_lead": min(best[1] - second[1] for best, second in output.top_logprobs),
            }
        )
    return runs


def locate_package():
    return tandem.__file__


if __name__ == "__main__":  # probe.py FUNCTION JSON_ARGUMENTS
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
