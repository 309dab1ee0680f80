"""What a conversion did."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmrt.ops import registry
from mmrt.text import count_of, printable, size_of


@dataclass
class Report:
    """What `convert` did. Printing it gives a summary."""

    path: str
    min_bytes: int
    mapped_tensors: int = 0
    mapped_bytes: int = 0
    inline: dict[str, tuple[int, int]] = field(default_factory=dict)  # by reason, the count and bytes left in the graph
    prepared_bytes: int = 0  # the prepared graph, with the constants that folding derived
    layout_bytes: int = 0  # second copies of weights, in the kernels' layouts
    program_bytes: int = 0  # stored plans, with the recipes of their native steps
    file_bytes: int = 0
    missing_ops: dict[str, str] = field(default_factory=dict)  # each op that mmrt cannot run, with a node that uses it
    precision: str = "float32"

    @property
    def inline_bytes(self) -> int:
        return sum(size for _, size in self.inline.values())

    def __str__(self) -> str:
        lines = [
            f"wrote {self.path}: {size_of(self.file_bytes)}" + f", in {self.precision}" * (self.precision != "float32"),
            f"  mapped    {size_of(self.mapped_bytes):>10}  {count_of(self.mapped_tensors, 'tensor')}",
            *(
                f"  inline    {size_of(size):>10}  {count_of(count, 'constant')} {reason}"
                for reason, (count, size) in self.inline.items()
            ),
        ]
        added = (
            ("prepared", self.prepared_bytes, "the optimised graph and its derived constants"),
            ("layouts", self.layout_bytes, "weights repacked for the kernels"),
            ("programs", self.program_bytes, "plans of the usual calls, for any input shapes"),
        )
        lines += [f"  {label:<10}{size_of(size):>10}  {meaning}" for label, size, meaning in added if size]
        if self.missing_ops:
            lines.append(f"The graph has {registry.describe_missing(self.missing_ops)}")
        return "\n".join(map(printable, lines))
