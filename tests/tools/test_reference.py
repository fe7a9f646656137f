import re
from pathlib import Path

from jaxshape.api.options import parse
from jaxshape.rewrite.schedule import builtin_rules
from jaxshape.tools.command.main import main


def rules(capsys, *arguments):
    status = main(["rules", *arguments])
    return status, "".join(capsys.readouterr())


def test_the_list_has_a_line_for_each_rule(capsys):
    status, text = rules(capsys)
    assert status == 0
    assert sorted(re.findall(r"^  (\w+) +(?:exact|real|fast) +\S", text, re.M)) == sorted(
        rule.name for rule in builtin_rules()
    )


def test_a_name_picks_a_rule_or_a_family(capsys):
    _, one = rules(capsys, "choose_platform_branch")
    assert "fires = (jnp.diagonal, 'f32[3, 3]')" in one and "absorb_inner_optimize" not in one
    assert one in rules(capsys, "calls")[1]
    status, text = rules(capsys, "choose_platfrom_branch")
    assert status == 2 and "Did you mean 'choose_platform_branch'?" in text


def test_the_reference_shows_each_rule_with_both_examples(capsys):
    sections = rules(capsys, "--markdown")[1].split("\n### ")[1:]
    assert sorted(section.split("`")[1] for section in sections) == sorted(rule.name for rule in builtin_rules())
    assert [section for section in sections if "\nfires = " not in section or "\nskips = " not in section] == []


def test_each_name_that_a_release_had_can_be_disabled_or_has_an_upgrade_step():
    released = Path(__file__).with_name("released_rule_names.txt").read_text().split()
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    kept = [name for name in released if f"`{name}`" not in changelog]
    assert parse({"disable": kept})[0].disable == set(kept)
