"""What only a check tells of: where an env strays from its API, or from its own spaces."""

from marlspec.adapters.agents.drivers import EVERYONE, Driver, ParallelDriver, RawStep
from marlspec.adapters.agents.infos import lookup
from marlspec.adapters.agents.table import AgentTable
from marlspec.adapters.agents.value_writer import ValueWriter
from marlspec.data.errors import Code, show_id
from marlspec.data.values import MISSING


def note_arrivals(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """Tells of agents who come back, or come with other spaces. Call it before they're admitted."""
    coming = [slot for slot in table.slots if not slot.present and slot.agent in raw_step.present]
    for slot, now in zip(coming, table.codecs_now([slot.agent for slot in coming])):
        if slot.occupant:
            problem = "started afresh, as it came back after it had left"
            writer.note(slot, ("present",), problem, is_fault=False)
        for name, first, later in zip(("observation", "action"), slot.codecs.spaces, now.spaces):
            if getattr(now, name) != getattr(slot.codecs, name):
                problem = (
                    f"expected the space of the first reset, {first}, found {later}: "
                    "declare one space that serves all episodes, and mask the actions that don't"
                )
                writer.note(slot, (name,), problem, Code.VALUE)


def note_step(writer: ValueWriter, table: AgentTable, raw_step: RawStep, driver: Driver) -> None:
    """Tells of what is unused or missing in a reset or a step, and of the driver's remarks."""
    _note_what_is_unused(writer, table, raw_step)
    for slot in table.slots:
        if slot.leaving and not slot.observed:
            problem = "expected an observation, found it missing"
            writer.note(slot, ("observation",), problem, Code.MISSING, is_fault=False)
    for agent, key, problem, code in raw_step.remarks:
        writer.note(table.slot_of.get(agent), key, problem, code, is_fault=False)
    if isinstance(driver, ParallelDriver) and not raw_step.is_first:
        _note_missing_results(writer, table, raw_step)


def _note_what_is_unused(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """Tells of observations and flags that are no agent's, and of masks with nothing to mask."""
    told = [("observation", a) for a, seen in raw_step.observations.items() if seen is not None]
    for flags in raw_step.terminations, raw_step.truncations:
        told += [("done", agent) for agent, flag in flags.items() if flag and agent != EVERYONE]
    for name, agent in told:
        if agent not in table.ever_present:
            problem = f"left out what is under {show_id(agent)}, who is not in the env"
            writer.note(None, (name,), problem, Code.UNDECLARED, is_fault=False)
    for slot in table.slots:
        mask = lookup(raw_step.infos, (slot.agent, "action_mask"))
        if not (slot.codecs.takes_masks or mask is None or mask is MISSING):
            problem = "left the mask in the info, as the action has no options to mask"
            writer.note(slot, ("action_mask",), problem, Code.UNDECLARED, is_fault=False)


def _note_missing_results(writer: ValueWriter, table: AgentTable, raw_step: RawStep) -> None:
    """Tells of the rewards and flags that a Parallel step lacks."""
    told = [("reward", "reward", raw_step.rewards)]
    if EVERYONE not in raw_step.terminations and EVERYONE not in raw_step.truncations:
        told += [("terminated", "flag", raw_step.terminations)]
        told += [("truncated", "flag", raw_step.truncations)]
    for slot in table.slots:
        for name, noun, given in told:
            if (slot.leaving or slot.acts) and slot.agent not in given:
                problem = f"expected a {noun}, found it missing"
                writer.note(slot, (name,), problem, Code.MISSING, is_fault=slot.present)
