"""The `checkpoint-N` folders of one run. Each comes and goes by one rename, so it is whole or absent."""

import re
import shutil
from collections.abc import Collection, Hashable
from pathlib import Path

from tensorkeep.integrations.transformers import seals
from tensorkeep.stores import system
from tensorkeep.stores.local import LocalStore

_CHECKPOINT = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


class Run:
    def __init__(self, root: str) -> None:
        self.root = Path(root)
        # The Trainer's uploads to the Hub leave out what begins with an underscore.
        self.drafts = self.root / "_tensorkeep-draft"

    def path(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        found = (_CHECKPOINT.fullmatch(path.name) for path in self.root.glob("checkpoint-*") if path.is_dir())
        return sorted(int(match[1]) for match in found if match)

    def recover(self) -> None:
        """Finish a save that was killed after its seal: it may have moved an older folder of its step away."""
        for draft in self.drafts.glob("checkpoint-*"):
            if seals.is_sealed(draft) and not (self.root / draft.name).exists():
                self._publish(draft)
        self.discard_drafts()

    def discard_drafts(self) -> None:
        if self.drafts.exists():
            shutil.rmtree(self.drafts)

    def stamps(self, step: int) -> dict[Path, Hashable]:
        """The files in a step's folder, each with what changes when it is written."""
        files = (path for path in self.path(step).rglob("*") if path.is_file())
        return {path: LocalStore(str(path.parent)).stamp(path.name) for path in files}

    def adopt(self, step: int, before: dict[Path, Hashable]) -> None:
        """Take into the draft what a subclass wrote past it, into a folder that it named by itself."""
        for path, stamp in self.stamps(step).items():
            if before.get(path) != stamp:
                target = self.drafts / path.relative_to(self.root)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)

    def commit(self, step: int) -> None:
        draft = self.drafts / self.path(step).name
        seals.seal(draft)
        for folder in (self.drafts, self.root, self.root.absolute().parent):
            system.sync_folder(str(folder))
        if self.path(step).exists():
            self._retire(step)
        self._publish(draft)

    def rotate(self, newest: int, limit: int | None, best: str | None, damaged: Collection[int]) -> None:
        """Order is by step, never by time. Later steps are another run's, or damaged: they stay, and do not count."""
        if limit is not None and limit > 0:
            older = [step for step in self.steps() if step < newest]
            kept = {step for step in older if best and self.path(step).name == Path(best).name}
            for step in reversed(older):
                if len(kept) + 1 < limit and step not in damaged and seals.is_finished(self.path(step)):
                    kept.add(step)
            for step in set(older) - kept:
                self._retire(step)
        shutil.rmtree(self.drafts, ignore_errors=True)  # the checkpoint has committed, and the next save tries again

    def _publish(self, draft: Path) -> None:
        draft.rename(self.root / draft.name)
        system.sync_folder(str(self.root))

    def _retire(self, step: int) -> None:
        self.path(step).rename(self.drafts / f"old-{step}")
        system.sync_folder(str(self.root))
