"""The private methods of Hugging Face's Trainer that we use. tests/frameworks covers them."""

from collections.abc import Callable
from typing import Any


class LoaderHook:
    """In front of a Trainer, it makes the loaders for some datasets, and Accelerate does not."""

    def takes(self, dataset: Any) -> bool:
        raise NotImplementedError

    def make_loader(
        self, dataset: Any, batch_size: int, collator: Callable[[Any], Any], is_training: bool
    ) -> Any:
        raise NotImplementedError

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **rest: Any) -> Any:
        trainer: Any = self
        if not self.takes(dataset):
            return super()._get_dataloader(dataset, description, batch_size, **rest)  # type: ignore[misc]
        collator = trainer._get_collator_with_removed_columns(trainer.data_collator, description)
        return self.make_loader(dataset, batch_size, collator, rest.get("is_training", False))


class NoStepAfterTheLast:
    """A Trainer that resumes from its last step would take one more, before it saw `max_steps`."""

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        trainer: Any = self
        if trainer.state.global_step < trainer.state.max_steps:
            super()._run_epoch(*args, **kwargs)  # type: ignore[misc]


class EvaluationAbandoned(Exception):
    """The Trainer is to go on with whatever its `control` now asks for."""


class AbandonableEvaluation:
    #: Whether `EvaluationAbandoned` may be raised, which is in the evaluations between steps.
    may_abandon_evaluation = False

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        usual = super()._maybe_log_save_evaluate  # type: ignore[misc]
        self.may_abandon_evaluation = True
        try:
            return usual(*args, **kwargs)  # type: ignore[no-any-return]
        except EvaluationAbandoned:
            pass
        finally:
            self.may_abandon_evaluation = False
        usual(*args, **kwargs)
