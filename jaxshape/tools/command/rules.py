"""List the built-in rules, or describe some in full.

usage: jaxshape rules [--markdown] [RULE | FAMILY]...

Each name that is shown can be passed to the option disable.
"""

from collections.abc import Sequence

from absl import app, flags

from jaxshape.api.options import parse
from jaxshape.rewrite.schedule import builtin_rules
from jaxshape.tools.report import reference


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("markdown", False, "Print the rule reference, as in docs/rules.md.", flag_values=values)


def main(names: Sequence[str], values: flags.FlagValues) -> int:
    try:
        parse({"disable": names})
    except ValueError as error:
        raise app.UsageError(str(error).removeprefix("disable: ")) from error
    rules = [rule for rule in builtin_rules() if not names or rule.name in names or rule.family in names]
    show = reference.as_markdown if values.markdown else reference.in_full if names else reference.as_list
    print(*show(rules), sep="\n")
    return 0
