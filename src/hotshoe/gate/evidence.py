"""What the gate and the marker keep of a watch: each receipt, and how its calls were seen."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from hotshoe.core.environment import expanded, receipts_folder
from hotshoe.observe.folders import Folder
from hotshoe.observe.log import Log
from hotshoe.observe.receipts import Kind, Seen
from hotshoe.observe.recording import Inspect
from hotshoe.observe.watch import watching


class Evidence(Log):
    def collecting(
        self, names: Sequence[str], inspect: Inspect | None = None, server: Folder | None = None
    ) -> AbstractContextManager[None]:
        """A server that this process started earlier writes to the HOTSHOE_RECEIPTS that it got."""
        inherited = filter(Path.exists, map(expanded, filter(None, [receipts_folder()])))
        servers = [*([] if server is None else [server]), *inherited]
        return watching(self, names, None, inspect, servers)

    @property
    def seen(self) -> Seen:
        return [(kind.evidence, receipt) for kind, receipt in self._counted()]

    def remarked(self, code: str) -> list[str]:
        return [it.subject for it in self._remarks if it.code == code]

    def _add(
        self, kind: Kind, calls: int, error: float | None = None, key: Hashable = None
    ) -> bool:
        return super()._add(kind, calls, error, (kind.evidence, kind.key))
