"""Steers the Trainer's own save into a draft folder, and lets it resume only from what has been checked."""

import errno
import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import transformers  # isort: skip  # first, so that its absence is the one reported
from accelerate.utils import gather_object

from tensorkeep.errors import CorruptError, printable, quote, require_release, warn
from tensorkeep.integrations.transformers import reloading, seals
from tensorkeep.integrations.transformers.folders import Run

T = TypeVar("T")


class TensorkeepMixin:
    """Put it in front of `Trainer`, or of any subclass: `class MyTrainer(TensorkeepMixin, Trainer)`.

    A checkpoint is then whole or absent, old ones go only after a new one has committed, and each is checked
    before it is loaded. `train(resume_from_checkpoint="auto")` takes the newest whole one, if there is any.
    """

    args: Any
    control: Any
    model: Any
    state: Any
    _tensorkeep_drafts: str | None = None  # during a save
    _tensorkeep_loading: str  # the folder of the last load
    _tensorkeep_damaged: frozenset[int] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        require_release(transformers, 5, 27)  # under 5.0, a resumed run got other weights
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TensorkeepMixin)]:
            raise TypeError(f"TensorkeepMixin has no effect after Trainer: put it first among {cls.__name__}'s bases")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any) -> Any:
        """As `Trainer.train`. `resume_from_checkpoint` may also be "auto".

        Raises:
            CorruptError: The given checkpoint is not whole, or the run has checkpoints and all are damaged.
        """
        wanted = resume_from_checkpoint
        run = Run(self._get_output_dir(None if wanted is True else trial))
        self._on_writers(run.recover)
        folder = None
        if wanted is True or wanted == "auto":
            folder = self._newest_whole(run)
            if folder is None and wanted is True:
                raise ValueError(f'{run.root} has no whole checkpoint. resume_from_checkpoint="auto" starts afresh.')
        elif wanted not in (None, False):
            folder = Path(wanted)
            self._require_whole(folder, weights_only=False)
        elif steps := self._united(run.steps):
            warn(
                f"{printable(str(run.root))} holds checkpoints up to step {max(steps)}, and this run starts afresh. "
                'Its saves will replace some, and "auto" would take a later one. Resume, or use another folder.'
            )
        if folder is not None:
            for doubt in self._united(partial(self._doubts, folder)):
                warn(f"{printable(str(folder))} {doubt}.")
        return self._stock.train(folder and str(folder), trial, *args, **options)

    @property
    def _stock(self) -> Any:
        return super()

    def _get_output_dir(self, trial: Any) -> str:
        return self._tensorkeep_drafts or str(self._stock._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        run, step, best = Run(self._get_output_dir(trial)), self.state.global_step, self.state.best_model_checkpoint
        before: dict[Path, Hashable] = {}

        def begin() -> None:
            run.recover()
            before.update(run.stamps(step))

        self._on_writers(begin)
        self._tensorkeep_drafts = str(run.drafts)
        try:
            # An error here ends this process, as in the stock Trainer: the others may be inside a collective call.
            self._stock._save_checkpoint(model, trial, *args, **options)
        except BaseException:
            if self.args.world_size == 1:
                run.discard_drafts()
            raise
        finally:
            self._tensorkeep_drafts, self.state.best_model_checkpoint = None, best
        # The Trainer looked for the best checkpoint among the drafts.
        if (best_step := self.state.best_global_step) and (best_step == step or run.path(best_step).exists()):
            best = os.path.join(self._get_output_dir(trial), run.path(best_step).name)

        def commit() -> None:
            run.adopt(step, before)
            self.state.save_to_json(str(run.drafts / run.path(step).name / seals.STATE))
            run.commit(step)

        self._on_writers(lambda: None)  # every process has written its files
        self.state.best_model_checkpoint = best
        self._on_writers(commit)
        self._tensorkeep_damaged -= {step}
        self._on_writers(lambda: run.rotate(step, self.args.save_total_limit, best, self._tensorkeep_damaged))
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run.path(step)))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._tensorkeep_drafts:  # the upload runs in the background, and a draft is about to move
            self._stock._push_from_checkpoint(checkpoint_folder)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        """The Trainer takes a step before it looks at the count, so a finished run would gain one at each restart."""
        if self.state.global_step >= self.state.max_steps > 0:
            self.control.should_training_stop = True
        else:
            self._stock._run_epoch(*args, **options)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **options: Any) -> None:
        self._tensorkeep_loading = resume_from_checkpoint
        self._stock._load_from_checkpoint(resume_from_checkpoint, *args, **options)

    def _load_best_model(self) -> None:
        self._tensorkeep_loading = self.state.best_model_checkpoint
        self._require_whole(Path(self._tensorkeep_loading), weights_only=True)
        self._stock._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        self._stock._issue_warnings_after_load(reloading.complete(self.model, self._tensorkeep_loading, load_result))

    def _newest_whole(self, run: Run) -> Path | None:
        self._tensorkeep_damaged, reports, finished = frozenset(), [], False
        for step in sorted(self._united(run.steps), reverse=True):
            folder = run.path(step)
            if not (damage := self._damage(folder, weights_only=False)):
                break
            self._tensorkeep_damaged |= {step}
            reports.append(f"\n  {folder.name}: {'; '.join(damage)}")
            finished = finished or all(self._on_writers(partial(seals.is_finished, folder)))
        else:
            folder = None
        passed_over = f"{printable(str(run.root))}: these checkpoints are not whole:{''.join(reports)}"
        if folder is None and finished:
            raise CorruptError(f"{passed_over}\nNo other is left. To start afresh, move them away.")
        if reports:
            warn(f"{passed_over}\n{f'Resuming from {folder.name}' if folder else 'Starting afresh'}.")
        return folder

    def _require_whole(self, folder: Path, *, weights_only: bool) -> None:
        if not any(self._on_writers(folder.is_dir)):
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint folder", str(folder))
        if damage := self._damage(folder, weights_only=weights_only):
            raise seals.refusal(folder, damage)

    def _damage(self, folder: Path, *, weights_only: bool) -> list[str]:
        def find() -> list[str]:
            damage = seals.find_damage(folder, weights_only=weights_only)
            # Only a seal can say that a file was never written.
            if weights_only or self.args.save_only_model or seals.is_sealed(folder) or not seals.is_finished(folder):
                return damage
            return damage + [f"{quote(name)} is missing" for name in seals.lacking(folder)]

        return self._united(find)

    def _doubts(self, folder: Path) -> list[str]:
        doubts = [] if seals.is_sealed(folder) else ["has no checksums, so damage to its weights would go unnoticed"]
        many = self.args.world_size > 1
        generators = f"rng_state_{self.args.process_index}.pth" if many else "rng_state.pth"
        last = f"rng_state_{self.args.world_size - 1}.pth" if many and not self.args.save_on_each_node else generators
        if lacking := seals.lacking(folder):
            doubts.append(f"was saved without {' and '.join(lacking)}, so that state starts afresh")
        elif not (folder / generators).exists() or not (folder / last).exists():
            doubts.append("lacks the random state of some processes, so the run will not repeat bit for bit")
        return doubts

    def _united(self, function: Callable[[], list[T]]) -> list[T]:
        return list(dict.fromkeys(item for items in self._on_writers(function) for item in items))

    def _on_writers(self, function: Callable[[], T]) -> list[T]:
        """Call it in the process that saves, one or one for each node. All get the results, or the first error."""
        outcome: list[T | Exception] = []
        try:
            outcome += [function()] if self.args.should_save else []
        except Exception as error:
            outcome.append(error)
        results: list[Any] = gather_object(outcome) if self.args.world_size > 1 else outcome
        for result in (*outcome, *results):
            if isinstance(result, Exception):
                raise result
        return results
