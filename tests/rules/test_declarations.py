"""Each built-in rule is held to what it declares. The property test runs the examples on which they fire."""

import pytest
from support import fired, skip_if_turned_off

from jaxshape.rewrite.rule import LEVELS
from jaxshape.rewrite.schedule import builtin_rules

each_rule = pytest.mark.parametrize("rule", builtin_rules(), ids=lambda rule: rule.name)


def _fires(rule, example, **options):
    options = {"numerics": rule.numerics, **example.options, **options}
    return rule.name in fired(example.function, *example.arguments(), **options)


def test_names_are_unique_and_differ_from_other_families():
    rules = builtin_rules()
    assert len({rule.name for rule in rules}) == len(rules)
    assert not [a.name for a in rules for b in rules if a.name == b.family != a.family]


@each_rule
def test_rule_fires_only_where_it_says(rule):
    assert rule.reason
    skip_if_turned_off(rule)
    assert _fires(rule, rule.fires)
    assert not _fires(rule, rule.skips)
    assert not _fires(rule, rule.fires, disable=[rule.family])
    if rule.numerics != "exact":
        assert not _fires(rule, rule.fires, numerics=LEVELS[LEVELS.index(rule.numerics) - 1])
