"""What the learner trains on: compact arrays of tokens, with a mask of those that the policy wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from repairgym.envs import Turn


@dataclass(frozen=True)
class RunLengths:
    """A number for each action token, run-length encoded, because it changes in only a few places."""

    values: tuple[float, ...]
    lengths: tuple[int, ...]

    @classmethod
    def encode(cls, numbers: ArrayLike) -> Self:
        dense = np.asarray(numbers, np.float64)
        starts = np.flatnonzero(np.diff(dense, prepend=np.nan) != 0)
        return cls(tuple(dense[starts].tolist()), tuple(np.diff(starts, append=len(dense)).tolist()))

    def decode(self) -> NDArray[np.float32]:
        return np.repeat(np.array(self.values, np.float32), self.lengths)

    def sum(self) -> float:
        return sum(value * length for value, length in zip(self.values, self.lengths, strict=True))


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An episode's tokens after its prompt. The fields after `is_action` have one value for each action token."""

    token_ids: NDArray[np.int32]
    is_action: NDArray[np.bool_]
    """The loss mask. It is false for the observations between turns."""
    logprobs: NDArray[np.float32]
    """The sampler's log-probabilities, at its temperature. A demonstration has none."""
    policy_versions: RunLengths
    rewards: RunLengths
    bonuses: RunLengths
    """They are added to the advantages, in the units of the rewards."""
    teacher_prompt_ids: NDArray[np.int32] | None = None
    """For self-distillation, a prompt that also tells the policy how this episode fared."""

    @classmethod
    def of(cls, turns: Sequence[Turn], rewards: ArrayLike = (), bonuses: ArrayLike = ()) -> Self:
        """The `rewards` and `bonuses` are those of the last action tokens. All earlier ones get zero."""
        parts = [ids for turn in turns for ids in (turn.observation_ids, turn.action_ids)][1:]
        lengths = tuple(len(turn.action_ids) for turn in turns)

        def padded(numbers: ArrayLike) -> RunLengths:
            return RunLengths.encode(np.concatenate([np.zeros(sum(lengths) - np.size(numbers)), numbers]))

        return cls(
            np.concatenate([np.array(ids, np.int32) for ids in parts]),
            np.repeat(np.arange(len(parts)) % 2 == 0, list(map(len, parts))),
            np.concatenate([np.array(turn.logprobs, np.float32) for turn in turns]),
            RunLengths.encode([version for turn in turns for version in turn.versions or [0] * len(turn.action_ids)]),
            padded(rewards),
            padded(bonuses),
        )

    @property
    def num_actions(self) -> int:
        return sum(self.policy_versions.lengths)


@dataclass(frozen=True)
class GroupSize:
    """What the driver must know of a group to choose the rank that trains on it."""

    num_tokens: int
    is_tied: bool = False
    """Whether its episodes all have one reward, no bonus and no teacher, so that it prefers none of them."""
    is_empty: bool = False
    """Whether all its episodes are masked."""
    episode_tokens: tuple[int, ...] = ()
    """Each episode's tokens after the prompt, if they are known. They are part of `num_tokens`."""


@dataclass(frozen=True, eq=False)
class Experience:
    """A group as the learner sees it: one prompt, and the trajectories that continue it."""

    prompt_ids: NDArray[np.int32]
    trajectories: tuple[Trajectory, ...]

    @classmethod
    def of(cls, prompt_ids: Sequence[int], trajectories: Sequence[Trajectory]) -> Self:
        return cls(np.array(prompt_ids, np.int32), tuple(trajectories))

    @property
    def size(self) -> GroupSize:
        has_bonus = any(any(each.bonuses.values) for each in self.trajectories)
        has_teacher = any(each.teacher_prompt_ids is not None for each in self.trajectories)
        is_tied = (
            not (has_bonus or has_teacher) and len({round(each.rewards.sum(), 9) for each in self.trajectories}) == 1
        )
        episode_tokens = tuple(len(each.token_ids) for each in self.trajectories)
        return GroupSize(len(self.prompt_ids) + sum(episode_tokens), is_tied, not self.trajectories, episode_tokens)
