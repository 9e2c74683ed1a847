"""Makes the settings of `tandem serve` from its flags and its file, in our words or vLLM's."""

import sys
from pathlib import Path
from typing import Any

import typer

from tandem.commands.secret_flags import CommandWithKeys, is_secret
from tandem.commands.vllm_flags.command_line import (
    ARITIES,
    RULED_NAMES,
    make_flag,
    split_command_line,
)
from tandem.commands.vllm_flags.flag import Flag, combine
from tandem.commands.vllm_flags.rules import Rule, Translation
from tandem.commands.vllm_flags.table import CONFLICTS, RULES
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError, short_repr
from tandem.core.settings_file import read_settings


class ServeCommand(CommandWithKeys):
    """Takes out the flags that have a rule before typer parses, which keeps them out of --help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = split_command_line(args)
        if line.warning:
            print(line.warning, file=sys.stderr, flush=True)
        ctx.meta[__name__] = line.flags
        ctx.allow_extra_args = any(is_secret(flag.name) for flag in line.flags)
        return super().parse_args(ctx, line.rest)


def read_serve_config(
    context: typer.Context, path: Path | None, parsed: dict[str, Any]
) -> ServeConfig:
    """`parsed` is what typer read, from the command line and from variables."""
    flags = [
        *(read_file_flags(path) if path else ()),
        *(Flag(name, value, flag_name(name)) for name, value in parsed.items()),
        *context.meta[__name__],
    ]
    models = [flag.value for flag in flags if flag.name == "model" and not flag.line]
    if "model" in parsed and models[-1] != parsed["model"]:
        may_be_a_key = any(is_secret(flag.name) and not flag.line for flag in flags)
        first, last = "given" if may_be_a_key else short_repr(models[0]), short_repr(models[-1])
        raise TandemError(f"MODEL is {first} but --model is {last}; give one of them")
    config, accepted = translate_flags(flags)
    if config.seed is not None and config.api_server_count > 1:
        accepted.append("--seed (with several ingress replicas, seeds stay random)")
    if config.enable_sleep_mode and not config.has_quick_sleep:
        accepted.append("--enable-sleep-mode (under Mooncake, a sleep still ends the actors)")
    if accepted:
        notice = "These ask for what Tandem does anyway, or change no answer"
        print(f"{notice}: {', '.join(accepted)}.", file=sys.stderr, flush=True)
    return config


def flag_name(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def read_file_flags(path: Path) -> list[Flag]:
    """A key with no value is left out, unless it is unknown and so must be reported."""
    values, places = read_settings(path, RULED_NAMES - {"model"})
    flags = []
    for name, place in places.items():
        line, _, written = place.rpartition(": ")
        if name in values or name.partition(".")[0].removeprefix("no_") not in ARITIES:
            flags.append(make_flag(name, values.get(name), written, line))
    return flags


def translate_flags(given: list[Flag]) -> tuple[ServeConfig, list[str]]:
    """Also returns the accepted flags. One error has all that is refused."""
    by_name: dict[str, list[Flag]] = {}
    for flag in given:
        by_name.setdefault(flag.name, []).append(flag)
    out = Translation(by_name["model"][-1].text if "model" in by_name else None)
    errors, config = [], None
    for name, flags in sorted(by_name.items(), key=lambda item: not item[1][-1].line):
        try:
            RULES.get(name, Rule()).apply(combine(flags), out)
        except TandemError as error:
            errors.append(str(error))
    try:
        places = {name: flag.place for name, flag in out.settings.items()}
        config = ServeConfig.checked(places, **{n: flag.value for n, flag in out.settings.items()})
    except TandemError as error:
        errors.append(str(error))
    for name, (conflicts, reason) in CONFLICTS.items():
        if config and name in by_name and conflicts(flag := by_name[name][-1], config):
            out.refuse(flag, reason, shows_value=True)
    errors[:0] = (f"{', '.join(them)} cannot be used: {why}" for why, them in out.refused.items())
    if len(errors) > 1:
        raise TandemError("\n  ".join(["these settings must change; see docs/vllm.md", *errors]))
    if errors or not config:
        raise TandemError(errors[0])
    return config, out.accepted
