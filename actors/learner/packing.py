"""Packs a rank's trajectories into micro-batches. A micro-batch is one prefix tree, or else padded rows."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.attention.sequence_parallel import TokenSplit
from repairgym.actors.attention.tree import AttentionSpec, TreeAttention
from repairgym.actors.experience import Trajectory
from repairgym.actors.trees import common_length, grow_tree

Columns = dict[str, Tensor]
"""Named tensors with one value for each action token of some rows."""
ColumnsOfRow = Callable[["Row"], Mapping[str, NDArray[Any]]]


@dataclass(frozen=True, eq=False)
class Row:
    """A trajectory with its prompt, and what the objective has computed for it during the step."""

    prompt_ids: NDArray[np.int32]
    trajectory: Trajectory
    columns: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """Each has one value for each action token."""

    def __len__(self) -> int:
        """The number of input tokens. The last token is only predicted."""
        return len(self.prompt_ids) + len(self.trajectory.token_ids) - 1


@dataclass(frozen=True)
class MicroBatch:
    """This rank's inputs of one forward pass, on the device. Under sequence parallelism they are a part of a tree."""

    input_ids: Tensor  # [tokens] of a tree, or [rows, length]
    outputs: Tensor  # [outputs]: the flat positions that predict an action token
    output_of_token: Tensor  # [action tokens]: an index into `outputs`
    targets: Tensor  # [action tokens]
    places: Tensor  # [action tokens]: where each is among those of the whole micro-batch
    num_tokens: int
    """The input tokens of the whole micro-batch."""
    num_actions: int
    """The action tokens of the whole micro-batch."""
    positions: Tensor | None = None  # [tokens] of a tree
    attend: TreeAttention | None = None

    def of_all_actions(self, own: Tensor) -> Tensor:
        """Given a value for each of this rank's action tokens, returns those of the whole micro-batch."""
        if self.attend is None or self.attend.split.ranks.size == 1:
            return own
        return self.attend.split.ranks.add_up(own.new_zeros(self.num_actions).index_copy(0, self.places, own))


def lengths_of(rows: Sequence[Row]) -> list[int]:
    return [row.trajectory.num_actions for row in rows]


def concat_rows(rows: Sequence[Row], of_row: ColumnsOfRow) -> Columns:
    """Concatenates each column over the rows, in float32."""
    each = [of_row(row) for row in rows]
    names = each[0] if each else ()
    return {name: torch.from_numpy(np.concatenate([own[name] for own in each], dtype=np.float32)) for name in names}


def split_rows(rows: Sequence[Row], columns: Columns) -> None:
    """Gives each row its part of each column."""
    for name, values in columns.items():
        for row, own in zip(rows, np.split(values.numpy(), np.cumsum(lengths_of(rows))[:-1]), strict=True):
            row.columns[name] = own


def divide(rows: Sequence[Row], budget: int, as_trees: bool) -> list[list[Row]]:
    """Divides rows into micro-batches of about `budget` tokens."""
    if as_trees:
        return _balance(_pieces(rows, budget), budget)
    batches: list[list[Row]] = []
    for row in sorted(rows, key=len, reverse=True):
        if batches and len(batches[-1]) < budget // len(batches[-1][0]):
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def collate(rows: Sequence[Row], attention: AttentionSpec | None, device: torch.device) -> MicroBatch:
    """Builds one prefix tree or, without `attention`, padded rows. With no rows it has one token and no target."""
    sequences = [(*row.prompt_ids.tolist(), *row.trajectory.token_ids[:-1].tolist()) for row in rows] or [(0,)]
    tensor = partial(torch.tensor, dtype=torch.long, device=device)
    positions = attend = None
    if attention is not None:
        tree = grow_tree(sequences)
        attend = TreeAttention(tree, device, attention)
        split, paths = attend.split, tree.paths
        input_ids, positions = split.own_tokens(tree.tokens), tensor(split.own_tokens(tree.positions))
    else:
        length = max(map(len, sequences))
        input_ids = np.array([ids + (0,) * (length - len(ids)) for ids in sequences])
        split = TokenSplit(input_ids.size)
        paths = [number * length + np.arange(len(ids)) for number, ids in enumerate(sequences)]
    nothing = [np.empty(0, np.int64)]
    nodes = [path[len(row.prompt_ids) - 1 :][row.trajectory.is_action] for row, path in zip(rows, paths, strict=False)]
    targets = np.concatenate([row.trajectory.token_ids[row.trajectory.is_action] for row in rows] or nothing)
    places, own_nodes = split.find(np.concatenate(nodes or nothing))
    outputs, output_of_token = np.unique(own_nodes, return_inverse=True)
    # A rank that predicts nothing still runs the head on one token, so that all ranks' passes are alike.
    own = tensor(outputs if len(outputs) else [0]), tensor(output_of_token), tensor(targets[places]), tensor(places)
    return MicroBatch(tensor(input_ids), *own, split.num_tokens, len(targets), positions, attend)


@dataclass
class _Piece:
    """Rows of one prompt that go into the same micro-batch, and the size of their tree."""

    num_tokens: int
    rows: list[Row]


def _pieces(rows: Sequence[Row], budget: int) -> list[_Piece]:
    """The rows of one prompt stay together, unless their replies alone are over the budget."""
    pieces = []
    prompts = {id(row.prompt_ids): row.prompt_ids for row in rows}
    keys = {number: ids.astype(">i4").tobytes() for number, ids in prompts.items()}  # They sort as the ids do.
    for _, alike in groupby(sorted(rows, key=lambda row: keys[id(row.prompt_ids)]), lambda r: keys[id(r.prompt_ids)]):
        members = sorted(alike, key=lambda row: row.trajectory.token_ids.astype(">i4").tobytes())
        prompt_length, previous = len(members[0].prompt_ids), list[int]()
        pieces.append(_Piece(prompt_length, []))
        for row in members:
            reply = row.trajectory.token_ids[:-1].tolist()
            shared, previous = common_length(previous, reply), reply
            if pieces[-1].rows and pieces[-1].num_tokens + len(reply) - shared > prompt_length + budget:
                pieces.append(_Piece(prompt_length, []))
                shared = 0
            pieces[-1].num_tokens += len(reply) - shared
            pieces[-1].rows.append(row)
    return pieces


def _balance(pieces: list[_Piece], budget: int) -> list[list[Row]]:
    """Puts the largest piece first into the emptiest micro-batch, or into a new one if that has no room."""
    batches: list[list[Row]] = [[] for _ in range(-(-sum(min(piece.num_tokens, budget) for piece in pieces) // budget))]
    sizes = [(0, number) for number in range(len(batches))]
    for piece in sorted(pieces, key=lambda piece: -piece.num_tokens):
        if sizes[0][0] and sizes[0][0] + piece.num_tokens > budget:
            heapq.heappush(sizes, (0, len(batches)))
            batches.append([])
        size, number = sizes[0]
        heapq.heapreplace(sizes, (size + piece.num_tokens, number))
        batches[number] += piece.rows
    return [batches[number] for _, number in sorted(sizes)]
