"""Fills a live target from a source: match everything first, then read, and only then change it."""

from collections.abc import Iterable
from typing import TypeVar

from tensorkeep import trampoline
from tensorkeep.errors import CorruptError, MismatchError, printable, quote, warn
from tensorkeep.groups.meeting import Meeting
from tensorkeep.restoring import consensus, optimizers
from tensorkeep.restoring.match import Matcher
from tensorkeep.restoring.plan import Mode, Plan
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Options
from tensorkeep.tree.patterns import Globs, Rename
from tensorkeep.tree.selection import Selection

T = TypeVar("T")
_MOST_LISTED = 20


def restore(
    target: T,
    source: Source,
    options: Options,
    meeting: Meeting,
    *,
    subtree: str | None,
    skip: str | Iterable[str],
    rename: Rename | None,
    strict: bool,
) -> T:
    """No rank changes its target before every rank has matched its own."""
    selection = Selection(source.manifest, subtree)
    if rename is not None:
        selection.rename(rename)
    skipped = Globs("skip", skip, selection.stem)
    plan = Plan(source, selection, options, skipped, renamed=rename is not None, ranks=meeting.size)
    matcher = Matcher(plan)
    result = trampoline.run(matcher.match(target, selection.root, None, Mode.PLAIN))
    matcher.leaves.excuse_ties()
    for pending in matcher.optimizers:  # last, when the models have shown where each parameter is
        trampoline.run(optimizers.match(matcher, pending))
    overflows = plan.fills.overflows()
    if meeting.size > 1:
        overflows = consensus.reach(meeting, plan, overflows)
    if skipped.patterns:
        skipped.refuse_unused(selection.all_paths())

    plan.fills.drop_overflows(overflows, plan.report)
    plan.fills.drop_conflicts(plan.report)
    plan.build_values(read=not (strict and plan.report))
    if strict and plan.report:
        raise MismatchError(plan.report.refusal())
    meeting.agree("a restore's match")

    try:
        plan.fills.run(options.meter, pinned=options.pinned)
    except CorruptError as error:  # as a plain one, so that nobody starts again on a changed target
        raise CorruptError(f"{error} The target may be partly written: do not train on it.") from None
    meeting.agree("a restore's reading")  # since `load_state_dict` may be a collective itself
    plan.apply()

    name = printable(source.name)
    if plan.report:
        warn(f"{name}: {plan.report.notice()}")
    plan.warn_of_opaque()
    if bare := plan.fills.left_on_meta():
        shown = ", ".join(map(quote, bare[:_MOST_LISTED])) + (", ..." if len(bare) > _MOST_LISTED else "")
        warn(f"{name}: these got no values, and are still on the meta device: {shown}")
    for caution in plan.cautions:
        warn(f"{name}: {caution}")
    filled: T = result.value
    return filled
