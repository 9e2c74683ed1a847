"""How a family's checkpoints differ from the names and layouts that the specs ask for.

Some differences need no declaration: a prefix such as `model.language_model.`, and a layer's
experts stacked in `experts.gate_up_proj` and `experts.down_proj`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.models.specs.shapes import Shapes

_LAYER = re.compile(r"model\.(layers|mtp\.layers|mtp_block)\.\d+\.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")


@dataclass(frozen=True)
class Fused:
    """A stored module whose rows are those of several of the model's, which are its siblings."""

    name: str
    members: tuple[str, ...]  # in the order of their rows
    groups: int = 1  # the rows come in so many runs, each with an equal share of every member


@dataclass(frozen=True, slots=True)
class Rows:
    """A member's rows in a fused tensor: the same `span` of each of its `groups` equal runs."""

    total: int
    span: range
    groups: int = 1

    @classmethod
    def of(cls, sizes: list[int], index: int, groups: int = 1) -> "Rows":
        first = sum(sizes[:index]) // groups
        return cls(sum(sizes), range(first, first + sizes[index] // groups), groups)

    def __len__(self) -> int:
        return len(self.span) * self.groups

    def indices(self) -> list[int]:
        starts = range(0, self.total, self.total // self.groups)
        return [start + row for start in starts for row in self.span]


@dataclass(frozen=True)
class Stacked:
    """Where one expert's projection lies in a tensor that holds those of all the layer's."""

    name: str  # of that tensor. Its bias and its scales add a suffix after `_`.
    expert: int
    rows: Rows
    is_transposed: bool
    is_last: bool  # of the layer's experts

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """What is wrong with the number of experts in a tensor, to follow its name."""
        if shape[:1] <= (self.expert,):
            return f"of shape {list(shape)} lacks expert {self.expert}"
        if self.is_last and shape[0] > self.expert + 1:
            return f"has {shape[0]} experts, but config.json implies {self.expert + 1}"
        return None


@dataclass(frozen=True)
class StoredLayout:
    """All of it is optional: a tensor that is stored as the model asks for it is found too."""

    # The model's name by the stored one, as whole dotted parts. One that starts with `model.`
    # replaces the start of a name. The others hold only in the decoder's layers. Of several
    # stored names for one, the usual one comes last.
    renames: Mapping[str, str] = field(default_factory=dict, hash=False)
    fused: tuple[Fused, ...] = ()
    transposed_experts: bool = False  # stacks may be [experts, inputs, outputs]; shapes tell
    interleaved_experts: bool = False  # a stack's gate and up alternate row by row
    unused: tuple[str, ...] = ()  # how the names of harmless tensors start, after the renames
    may_be_infinite: tuple[str, ...] = ()  # how the names of such weights end
    has_mtp_module: bool = False  # the MTP head is `mtp.fc`, `mtp.layers.0` and so on, as Qwen's

    def model_name(self, stored: str) -> str:
        """Takes a name whose prefix is already `model.`."""
        return _rename(stored, self.renames)

    def stored_module(self, module: str) -> str:
        """What a checkpoint calls the module that holds one of the model's."""
        parent, _, leaf = module.rpartition(".")
        leaf = next((each.name for each in self.fused if leaf in each.members), leaf)
        return _rename(f"{parent}.{leaf}", {new: old for old, new in self.renames.items()})

    def fused_in(self, name: str, shapes: Shapes) -> list[tuple[str, Rows]]:
        """The modules that may hold a weight or a bias among others."""
        module, _, kind = name.rpartition(".")
        parent, _, leaf = module.rpartition(".")
        found = []
        for each in (each for each in self.fused if leaf in each.members):
            members = [f"{parent}.{member}.{kind}" for member in each.members]
            if all(member in shapes for member in members):
                sizes = [shapes[member][0] for member in members]
                rows = Rows.of(sizes, members.index(name), each.groups)
                found.append((f"{parent}.{each.name}", rows))
        return found

    def stacked_in(self, module: str, shapes: Shapes, stored: Shapes) -> Stacked | None:
        """For an expert's projection. `stored` has the shapes of the checkpoint's tensors."""
        if not (match := _EXPERT.fullmatch(module)):
            return None
        experts, expert, projection = match[1], int(match[2]), match[3]
        hidden, size = shapes[f"{experts}.{expert}.down_proj.weight"]
        gate_up, down = f"{experts}.gate_up_proj", f"{experts}.down_proj"
        # The two stacks are never both square.
        ends = [(*stored.get(gate_up, ())[1:], 2 * size), (*stored.get(down, ())[1:], hidden)]
        is_transposed = self.transposed_experts and any(
            len(each) == 3 and each[0] != each[1] == each[2] for each in ends
        )
        is_last = f"{experts}.{expert + 1}.down_proj.weight" not in shapes
        if projection == "down":
            return Stacked(down, expert, Rows.of([hidden], 0), is_transposed, is_last)
        groups = size if self.interleaved_experts else 1
        rows = Rows.of([size, size], int(projection == "up"), groups)
        return Stacked(gate_up, expert, rows, is_transposed, is_last)


AS_ASKED = StoredLayout()


def _rename(name: str, renames: Mapping[str, str]) -> str:
    """In one pass, so that no rename acts on another's result. The longest match wins."""
    if not renames:
        return name
    olds = sorted(renames, key=len, reverse=True)
    if not (layer := _LAYER.match(name)):
        starts = (old for old in olds if f"{name}.".startswith(f"{old}."))
        return next((renames[old] + name[len(old) :] for old in starts), name)
    parts = rf"(?<![^.])({'|'.join(map(re.escape, olds))})(?![^.])"
    return layer[0] + re.sub(parts, lambda match: renames[match[0]], name[layer.end() :])
