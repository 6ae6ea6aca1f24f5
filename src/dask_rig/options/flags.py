"""The options' flags, and the one parser that reads them."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import click

from dask_rig.errors import OptionError, UnknownOptionError
from dask_rig.options import values
from dask_rig.options.declarations import DECLARATIONS, flags_of
from dask_rig.options.names import flag_advice


def option_settings(without: Collection[str] = ()) -> list[tuple[list[str], dict[str, Any]]]:
    """For `click.Option`. Values stay text and unset flags None, so that the config applies."""
    options = []
    for name, declaration in DECLARATIONS.items():
        if name in without or not (flags := flags_of(name)):
            continue
        help = declaration.help
        if declaration.default is not None:
            shown = {"True": "on", "False": "off"}.get(str(declaration.default))
            help += f" Default: {shown or declaration.default}."
        settings: dict[str, Any] = {"help": help, "default": None}
        if declaration.metavar is not None:
            settings.update(metavar=declaration.metavar, multiple=declaration.repeatable)
        options.append(([*flags, name], settings))
    return options


class FlagParser(click.Command):
    """A switch may be followed by True or False, as dask-jobqueue and `dask ssh` write it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, self._with_bare_switches(ctx, args))
        except click.NoSuchOption as error:
            raise click.UsageError(self.unknown(error.option_name)) from None

    def unknown(self, word: str, listing: str = "--help") -> str:
        flag = word.partition("=")[0]
        shown = [option for option in self._options() if not option.hidden]
        flags = [name for option in shown for name in (*option.opts, *option.secondary_opts)]
        return f"unknown option {flag}; {flag_advice(flag, flags, listing)}"

    def _options(self) -> list[click.Option]:
        return [param for param in self.params if isinstance(param, click.Option)]

    def _with_bare_switches(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--on True` and `--on=yes` become `--on`, and `--on False` its opposite, if any."""
        options = {flag: o for o in self._options() for flag in (*o.opts, *o.secondary_opts)}
        bare, rest = [], args[::-1]
        while rest and rest[-1] != "--" and (rest[-1][:1] == "-" or ctx.allow_interspersed_args):
            word = rest.pop()
            flag, equals, value = word.partition("=")
            if flag not in options or not options[flag].is_flag:
                bare += [word, rest.pop()] if word in options and rest else [word]
                continue
            is_on = True
            if equals:
                is_on = values.checked(flag, values.boolean, value)
            elif rest:
                with contextlib.suppress(ValueError):
                    is_on = values.boolean(rest[-1])
                    rest.pop()
            on, off = options[flag].opts, options[flag].secondary_opts
            bare += [flag] if is_on else (off if flag in on else on)[:1]
        return [*bare, *reversed(rest)]


def from_flags(words: Sequence[str]) -> dict[str, Any]:
    """What flags say, by option. Words that are no flag's are for a preload, if there is one."""
    parser = FlagParser("worker", add_help_option=False)
    parser.params += (click.Option(flags, **settings) for flags, settings in option_settings())
    try:
        read = parser.make_context(
            None, list(words), ignore_unknown_options=True, allow_extra_args=True
        )
    except click.UsageError as error:
        raise OptionError(error.format_message()) from None
    given = {name: value for name, value in read.params.items() if value not in (None, ())}
    if read.args and "preload" not in given:
        raise UnknownOptionError(parser.unknown(read.args[0], "`dask-rig worker --help`"))
    return {**given, "preload_argv": read.args} if read.args else given
