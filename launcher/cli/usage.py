"""How a command's help is laid out, and how a mistake on the command line is told.

A command's docstring is its help. Its paragraph that begins with "Example" is shown last, and is never wrapped.
"""

import inspect
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from launcher.wording import printable

_INDENT = "  "
_WIDEST_FIRST_COLUMN = 24
_NARROWEST_SECOND_COLUMN = 24


class UsageError(typer.BadParameter):
    """The command line is wrong. The message is a whole sentence, so it needs no "Invalid value" before it."""

    def format_message(self) -> str:
        return printable(self.message)


class Command(TyperCommand):
    """Its help names no Python types, and no limits that nobody meets."""

    @property
    def examples(self) -> list[str]:
        paragraphs = [each for each in self._paragraphs if each.startswith("Example")]
        return [line.strip() for each in paragraphs for line in each.partition(":")[2].strip().splitlines()]

    @property
    def summary(self) -> str:
        return self._paragraphs[0]

    @property
    def _paragraphs(self) -> list[str]:
        return inspect.cleandoc(self.help or "").split("\n\n")

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(_name(each) if each.required else f"[{_name(each)}]" for each in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        for paragraph in self._paragraphs:
            if not paragraph.startswith("Example"):
                _write_paragraph(formatter, paragraph)
        _write_parameters(formatter, self.get_params(ctx))
        if self.epilog:
            _write_paragraph(formatter, self.epilog)
        formatter.write("\nExamples:\n" if len(self.examples) > 1 else "\nExample:\n")
        formatter.write("".join(f"{_INDENT}{example}\n" for example in self.examples))


class Group(TyperGroup):
    """Lists its commands under their headings, each with its first example."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] == ["help"]:
            args = [*args[1:2], "--help"]
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        _write_paragraph(formatter, self.help or "")
        commands = [each for each in self.commands.values() if isinstance(each, Command)]
        longest_name = max(map(len, self.commands))
        for heading, listed in groupby(commands, lambda command: command.rich_help_panel):
            formatter.write(f"\n{heading}:\n")
            for command in listed:
                _write_row(formatter, str(command.name), command.summary, longest_name)
                for example in command.examples[:1]:
                    formatter.write(f"{_INDENT}{'':{longest_name}}{_INDENT}{_INDENT}$ {example}\n")
        _write_parameters(formatter, self.get_params(ctx))
        _write_paragraph(formatter, self.epilog or "")


def _write_parameters(formatter: Any, parameters: list[Any]) -> None:
    for heading, kind in (("Arguments", "argument"), ("Options", "option")):
        rows = {_name(each): " ".join(_description(each)) for each in parameters if each.param_type_name == kind}
        if rows:
            formatter.write(f"\n{heading}:\n")
        for name, text in rows.items():
            _write_row(formatter, name, text, min(max(map(len, rows)), _WIDEST_FIRST_COLUMN))


def _name(parameter: Any) -> str:
    placeholder: str = (parameter.metavar or parameter.name.upper()).strip("[]")
    if parameter.param_type_name == "argument":
        return placeholder
    flags = ", ".join(sorted(parameter.opts + parameter.secondary_opts, key=len))
    return flags if parameter.is_flag else f"{flags} {placeholder}"


def _description(parameter: Any) -> Iterator[str]:
    yield parameter.help or ""
    if parameter.envvar:
        yield f"Also read from ${parameter.envvar}."
    if parameter.show_default and parameter.default not in (None, "") and parameter.default is not False:
        yield f"Default: {parameter.default}"


def _write_row(formatter: Any, name: str, text: str, name_width: int) -> None:
    """The text goes beside the name, or below it if there is no room."""
    margin = " " * (len(_INDENT) + name_width + len(_INDENT))
    if formatter.width - len(margin) < _NARROWEST_SECOND_COLUMN:
        margin = _INDENT * 3
    start = f"{_INDENT}{name}{_INDENT}".ljust(len(margin))
    if len(start) > len(margin):
        formatter.write(f"{_INDENT}{name}\n")
        start = margin
    formatter.write(f"{_wrapped(text, formatter.width, start, margin) or start.rstrip()}\n")


def _write_paragraph(formatter: Any, text: str) -> None:
    formatter.write(f"\n{_wrapped(text, formatter.width)}\n")


def _wrapped(text: str, width: int, start: str = "", margin: str = "") -> str:
    """Flags and addresses stay whole, so that they can be copied and searched for."""
    wrapper = textwrap.TextWrapper(width, start, margin, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(" ".join(text.split()))
