"""Foreign pickles, as the nodes that our own encoder would make of the same values. Nothing in them is run.

`machine` turns opcodes into inert values, the rules say which of those are rows of the closed table, and
`table` numbers them.
"""

from tensorkeep.foreign.pickles.table import Table, TableSource
from tensorkeep.foreign.pickles.values import Budget, Call, Name, Storage, Strided, Typed, mapping

__all__ = ["Budget", "Call", "Name", "Storage", "Strided", "Table", "TableSource", "Typed", "mapping"]
