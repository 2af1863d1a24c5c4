"""The rewards of a turn-based env: `env.rewards` says when, and `last()` says how much."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from marlspec.adapters.agents.drivers import Remark
from marlspec.data.arrays import as_numbers
from marlspec.data.errors import Code

Amount = float | np.ndarray

_ROUNDING = 1e-5
"""The share of the rewards' size by which sums may differ, as an env may add in float32."""


class TurnRewards:
    """One episode's rewards. What `env.rewards` paid an agent is put right at its next turn."""

    def __init__(self) -> None:
        self._sums: dict[Any, tuple[Amount, Amount]] = {}
        """For each agent, the sums of `env.rewards` and of `last()`, up to its latest turn."""
        self._disputed: set[Any] = set()
        """The agents for whom the two have disagreed."""
        self._due: dict[Any, Amount] = {}
        self._since_turn: dict[Any, list[Amount]] = {}
        self._latest: dict[Any, Amount] = {}
        self._unreadable: dict[Any, Any] = {}
        self._remarks: list[Remark] = []

    def pay(self, rewards: Mapping[Any, Any]) -> None:
        """Books `env.rewards` after a move."""
        self._book(self._amounts(rewards))

    def pay_unless_stale(self, rewards: Mapping[Any, Any], gone: Container[Any]) -> None:
        """Books `env.rewards` after a `None` step, in which many envs leave them as they were."""
        amounts = {a: amount for a, amount in self._amounts(rewards).items() if a not in gone}
        if not all(np.array_equal(x, self._latest.get(agent, 0)) for agent, x in amounts.items()):
            self._book(amounts)

    def paid(self, agent: Any) -> Amount:
        """What `env.rewards` gave an agent since its last turn."""
        return sum(self._since_turn.get(agent, ()), 0.0)

    def settle(self, agent: Any, reward: Any) -> None:
        """Takes what `last()` gives an agent at its turn as the truth."""
        payments, told = self._since_turn.pop(agent, ()), self._amount(agent, reward)
        if not payments and type(told) is float and not told:
            return
        paid = sum(payments, 0.0)
        before = self._sums.get(agent, (0.0, 0.0))
        self._sums[agent] = before[0] + paid, before[1] + told
        if not _agree(paid, told, sum(map(np.abs, payments), 0.0)):
            self._due[agent] = self._due.get(agent, 0.0) + (told - paid)
            self._disputed.add(agent)
            problem = (
                f"env.rewards add up to {_show(paid)} between two turns, but last() gives "
                f"{_show(told)}; the data follows last()"
            )
            self._remarks.append(Remark(agent, ("reward",), problem, Code.VALUE))

    def write_off(self, agent: Any, held: Any) -> None:
        """Closes the account of an agent who gets no last turn. The env has `held` for it."""
        paid = sum(self._since_turn.pop(agent, ()), 0.0)
        total = paid if held is None else self._amount(agent, held)
        if not _agree(paid, total, np.abs(paid)):
            self._due[agent] = self._due.get(agent, 0.0) + (total - paid)
        if np.any(total) or np.any(paid):
            problem = (
                f"kept a reward of {_show(total)} that last() never gave, "
                "as the agent has no further turn"
            )
            self._remarks.append(Remark(agent, ("reward",), problem))

    def unequal_sums(self, leavers: Iterable[Any]) -> Iterator[Remark]:
        """Both returns of each leaver for whom `env.rewards` and `last()` disagree."""
        for agent in filter(self._disputed.__contains__, leavers):
            paid, told = self._sums[agent]
            if not _agree(paid, told, np.abs(paid)):
                problem = (
                    f"over the episode env.rewards add up to {_show(paid)}, "
                    f"and last() gives {_show(told)}"
                )
                yield Remark(agent, ("reward",), problem, Code.UNDECLARED)

    def take_rewards(self) -> dict[Any, Any]:
        """What is due since the last call. What is no number is passed on, to be refused."""
        rewards = self._due | self._unreadable
        self._due, self._unreadable = {}, {}
        return rewards

    def take_remarks(self) -> list[Remark]:
        remarks, self._remarks = self._remarks, []
        return remarks

    def _book(self, amounts: dict[Any, Amount]) -> None:
        self._latest = amounts
        for agent, amount in amounts.items():
            self._due[agent] = self._due.get(agent, 0.0) + amount
            self._since_turn.setdefault(agent, []).append(amount)

    def _amounts(self, rewards: Mapping[Any, Any]) -> dict[Any, Amount]:
        return {
            agent: self._amount(agent, reward)
            for agent, reward in rewards.items()
            if not isinstance(reward, (int, float, np.number)) or reward
        }

    def _amount(self, agent: Any, reward: Any) -> Amount:
        """A copy, as an env may add to an array in place."""
        if isinstance(reward, (int, float)):
            return float(reward)
        array = as_numbers(reward)
        if array is None:
            self._unreadable[agent] = reward
            return 0.0
        return array.astype(np.float64) if array.ndim else float(array)


def _agree(a: Amount, b: Amount, size: Amount) -> bool:
    """Whether two sums, whose terms have this size in all, are equal but for rounding."""
    if isinstance(a, float) and isinstance(b, float) and a == b:
        return True
    slack = _ROUNDING * np.nan_to_num(size, posinf=0)
    return bool(np.isclose(a, b, rtol=0, atol=slack, equal_nan=True).all())


def _show(amount: Amount) -> str:
    text = ", ".join(f"{number:.7g}" for number in np.ravel(amount))
    return f"[{text}]" if np.size(amount) > 1 else text
