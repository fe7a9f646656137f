"""Plans: which values share a buffer, their figures, and the validator that replays them."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest
import training_steps
from jax import lax
from support import f32

import jaxshape
from jaxshape.stepwise import planner
from jaxshape.stepwise.program import Alias
from jaxshape.stepwise.validator import InvalidPlanError, validate


def in_place(fun, *args, **options):
    return [alias.operation for alias in jaxshape.plan(jaxshape.optimize(fun, **options), *args).aliases]


def internal_sum(x, y):
    return jnp.exp(x) + jnp.sin(y)


def test_a_chain_needs_one_buffer():
    plan = jaxshape.plan(lambda x: jnp.tanh(jnp.sin(jnp.exp(x))), f32(256))
    assert [(alias.result, alias.operand) for alias in plan.aliases] == [("%2", "%1"), ("%3", "%2")]
    assert (plan.peak_bytes, plan.lower_bound_bytes, plan.unshared_bytes) == (1024, 1024, 3072)


def test_what_the_caller_sees_is_never_overwritten():
    constant = jnp.arange(4.0)
    assert in_place(jnp.exp, f32(4)) == []
    assert in_place(lambda x: x * constant, f32(4)) == []
    assert in_place(lambda x: (y := jnp.exp(x), jnp.sin(y)), f32(4)) == []
    assert in_place(jnp.exp, f32(4), donate_argnums=0) == ["exp"]


def test_a_live_view_keeps_its_base_from_being_overwritten():
    def scaled(x, is_viewed):
        y = jnp.exp(x)
        flat = (y if is_viewed else x).reshape(-1)
        return flat * jnp.sin(y).max()

    assert "sin" in in_place(scaled, f32(4, 4), False, static_argnums=1)
    assert in_place(scaled, f32(4, 4), True, static_argnums=1) == ["mul"]


def test_sizes_must_match_in_bytes():
    assert in_place(lambda x: jnp.exp(x).astype(jnp.int32), f32(8)) == ["convert_element_type"]
    assert in_place(lambda x: jnp.exp(x).astype(jnp.float16), f32(8)) == []
    assert in_place(lambda x, y: jnp.exp(x) > y, f32(3, 1), f32(3, 4)) == []  # 12 bytes each, but not alike
    assert in_place(lambda x: jnp.sin(jnp.exp(x)), f32(0)) == []


def test_updates_and_loops_work_in_place_and_products_do_not():
    assert in_place(lambda x, i: jnp.exp(x).at[i].add(1), f32(8), jnp.arange(2))[-1] == "scatter-add"
    assert "while" in in_place(lambda x, n: lax.fori_loop(0, n, lambda _, c: jnp.sin(c), jnp.exp(x)), f32(8), 3)
    assert in_place(lambda x: jnp.exp(x) @ x, f32(8, 8)) == []


def test_a_product_reads_a_transposed_matrix_without_a_copy():
    assert jaxshape.plan(lambda x, w: x @ w.T, f32(2, 64), f32(64, 64)).unshared_bytes == 2 * 64 * 4


def test_a_step_that_frees_memory_moves_up():
    def late_sums(x):
        tables = [jnp.sin(x * k) for k in range(2, 10)]
        return [table.max() for table in tables]

    assert jaxshape.plan(late_sums, f32(1000)).peak_bytes < 2 * 4000


def test_donatable_names_the_arguments_that_lower_the_peak():
    def update(params, rate, grads, *, state):
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), jnp.sin(state)

    params = {"w": f32(64, 64), "b": f32(64)}
    plan = jaxshape.plan(update, params, 0.1, params, state=f32(4096, 2))
    assert plan.donatable == (0, "state")
    assert "donate_argnums=(0,), donate_argnames=('state',)" in repr(plan)
    donating = jaxshape.optimize(update, donate_argnames=("params", "state"))
    better = jaxshape.plan(donating, params, 0.1, params, state=f32(4096, 2))
    assert better.peak_bytes < plan.peak_bytes and better.donatable == ()
    assert jaxshape.plan(jnp.matmul, f32(8, 8), f32(8, 8)).donatable == ()


def test_the_state_of_a_training_step_is_donatable_and_its_batch_is_not():
    step, args = training_steps.mlp(batch=512, width=16)
    assert jaxshape.plan(step, *args).donatable == (0, 1)


def test_donatable_counts_static_arguments_among_the_positions():
    assert jaxshape.plan(jaxshape.optimize(lambda n, x: x**n, static_argnums=0), 3, f32(8)).donatable == (1,)


def test_an_alias_goes_stale_when_its_operand_is_broadcast():
    plan = jaxshape.plan(internal_sum, f32(3, 3), f32(3, 3))
    plan.validate(f32(3, 3), f32(3, 3))
    plan.validate(f32(5, 5), f32(5, 1))
    with pytest.raises(ValueError, match=r"%3 = add over %1 .*test_planner.py.* f32\[3,3\] .* f32\[3,1\]"):
        plan.validate(f32(3, 1), f32(3, 3))
    with pytest.raises(ValueError, match="%3 = add over %1"):
        plan.validate(f32(3), f32(3, 3))
    assert [alias.operand for alias in jaxshape.plan(internal_sum, f32(3, 1), f32(3, 3)).aliases] == ["%2"]


def test_a_plan_needs_concrete_shapes():
    report = jaxshape.explain(jnp.exp, f32(*jax.export.symbolic_shape("n")))
    with pytest.raises(ValueError, match="concrete shapes"):
        _ = report.plan


@pytest.mark.parametrize("model", [training_steps.mlp, training_steps.cnn, training_steps.transformer])
def test_training_steps_are_planned_near_the_lower_bound(model):
    step, args = model(batch=8, width=32)
    plan = jaxshape.explain(step, *args).plan
    assert plan.lower_bound_bytes <= plan.peak_bytes <= 1.1 * plan.lower_bound_bytes < plan.unshared_bytes / 1.5


def corruptions(program, placement):
    """Each placement that differs from a right one in one wrong decision."""
    owners = {name for name, value in program.values.items() if value.role in ("argument", "constant")}
    for at, action in enumerate(placement):
        step = program.steps[action.step]

        def changed(at=at, action=action, **changes):
            return (*placement[:at], dataclasses.replace(action, **changes), *placement[at + 1 :])

        dying = {*action.frees, *(alias.operand for alias in action.aliases)}
        for result, operand in itertools.product(step.results, step.operands):
            is_safe = (result, operand) in step.in_place and operand in dying
            if not is_safe or program.values[result].nbytes != program.values[operand].nbytes:
                frees = tuple(name for name in dying if name != operand)
                yield changed(aliases=(Alias(result, operand, 0, step.operation, ""),), frees=frees)
        for name in {*step.operands, *step.results} - dying:
            yield changed(frees=(*action.frees, name))
        for name in dying:
            yield changed(frees=(*action.frees, name))
        if any(program.values[name].role == "computed" for name in action.frees):
            yield changed(frees=())
        if action.aliases:
            yield changed(aliases=action.aliases * 2)
        yield changed(frees=(*action.frees, min(owners)))
        yield (*placement[:at], *placement[at + 1 :])
        if at and set(program.steps[placement[at - 1].step].results) & set(step.operands):
            yield (*placement[: at - 1], action, placement[at - 1], *placement[at + 1 :])


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_the_validator_catches_every_corrupted_plan(donate):
    step, args = training_steps.mlp(batch=8, width=8, depth=2)
    plan = jaxshape.plan(jaxshape.optimize(step, donate_argnums=donate), *args)
    wrong = list(corruptions(plan._program, plan._placement))
    assert len(wrong) > 300
    for placement in wrong:
        with pytest.raises(InvalidPlanError):
            validate(plan._program, placement, figures=False)  # for what it does, not for its arithmetic


def test_the_validator_catches_wrong_figures_and_reordered_effects():
    def noisy(x):
        jax.debug.print("one")
        jax.debug.print("two")
        return jnp.exp(x)

    program = jaxshape.plan(noisy, f32(4))._program
    first, second, third = planner.place(program)
    with pytest.raises(InvalidPlanError, match="order of effects"):
        validate(program, (second, first, third))
    with pytest.raises(InvalidPlanError, match="takes 16 bytes"):
        validate(program, (first, second, dataclasses.replace(third, peak_bytes=0)))
