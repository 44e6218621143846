"""Train, evaluate, predict or export with a recipe. Copy this file and change it, the step too.

accelerate launch train.py                                   the quick start
accelerate launch train.py --recipe my.py --optimizer.lr 3e-4
python train.py --help                                       every setting
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import trainlib as tl

if TYPE_CHECKING:  # torch is imported only once the config is known to be sound.
    from accelerate import Accelerator


def train_step(
    model: Any, batch: tl.GlobalBatch, optimizer: Any, accelerator: Accelerator, **options: Any
) -> dict[str, Any]:
    """One update. Add a teacher, a penalty or noise here, as trainlib's manual shows."""
    step = tl.Step(model, batch, optimizer, accelerator, **options)

    def compute_gradients() -> None:
        step.zero_grad()
        for data in step.micro_batches():  # Each is seeded, and on the device.
            with step.autocast():
                result = model(data)  # The recipe's compute_loss, as {"loss": ..., ...}.
            step.backward(result)  # Weighted by its share of the batch, and scaled for fp16.
        # Now the gradients are those of the whole batch: synced, unscaled and not yet clipped.

    compute_gradients()
    return step.update(compute_gradients)  # Clip, then step or skip. LBFGS computes them again.


def train(cfg: tl.Config, recipe: tl.Recipe, accelerator: Accelerator) -> dict[str, Any]:
    data, progress = recipe.build_data(), recipe.progress
    with tl.Run(cfg, recipe, data, accelerator) as run:
        # 1. Build. Mistakes show here, before anything is written.
        loader = recipe.build_loader(data, "train", training=True)
        epoch_length = loader.steps_per_epoch
        progress.plan(epoch_length, epochs=cfg.train.epochs, max_steps=cfg.train.max_steps)
        model = recipe.build_model()
        if cfg.init_from and not run.checkpoint:
            tl.load_weights(model, cfg.init_from, strict=False)
        val_loader, extra_loaders = run.build_val_loaders(model)
        optimizer = recipe.build_optimizer(model)
        scheduler = tl.build_scheduler(
            optimizer,
            total_steps=progress.total_steps,
            steps_per_epoch=epoch_length,
            **cfg.scheduler,
        )
        prepared = tl.prepare_model(
            model, recipe.compute_loss, accelerator, compile=cfg.train.compile, return_dict=True
        )
        step_fn = recipe.step_fn(model, loader, default=train_step)  # Unless it has its own.
        ema = tl.ModelEma(model, decay=cfg.train.ema_decay) if cfg.train.ema_decay else None
        hooks = recipe.build_hooks(model, optimizer)

        # 2. Resume. Anything with a state_dict that you add here is saved and restored too.
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
        if not run.resume({**state, "loader": loader}):
            return run.summary()  # It has finished already.

        # 3. Periodic work. It runs between steps in this order, and once more at the end.
        # An interval is 500 (steps), "2ep" or "10%". A resume runs what a stop has left undone.
        run.save_on_signal(hooks)
        reporter = tl.Reporter(run, hooks, loader, cfg.log)

        def score(split: Any) -> dict[str, float]:
            return tl.evaluate(model, split, accelerator, hooks=hooks, **recipe.eval_functions)

        @hooks.every(cfg.eval.every, at_start=cfg.eval.at_start)
        def validate() -> None:
            if val_loader is None:
                return
            with run.averaged():
                others = {name: score(each) for name, each in extra_loaders.items()}
                metrics = score(val_loader)
                is_best = run.keep_if_best(metrics, model)
            reporter.log_validation(metrics, is_best=is_best, others=others)
            scheduler.observe(run.best.value_in(metrics), goal=cfg.eval.goal)
            if run.best.out_of_patience:
                progress.stop()

        @hooks.every(cfg.checkpoint.every, at_start=cfg.checkpoint.at_start)
        def save() -> None:
            run.save()

        @hooks.every(cfg.analyze.every, at_start=cfg.analyze.at_start)
        def analyze() -> None:
            with run.averaged():
                run.analyze(model, data)

        # 4. Train.
        hooks.fire("run:before")
        hooks.run_jobs(progress)
        while not progress.done:
            tl.train_one_epoch(
                prepared,
                loader,
                optimizer,
                accelerator,
                scheduler=scheduler,
                ema=ema,
                progress=progress,
                hooks=hooks,
                step_fn=step_fn,
                count_items=recipe.count_items,
                clip_grad_norm=cfg.train.clip_grad_norm,
                clip_norm_type=cfg.train.clip_norm_type,
                skip_nonfinite=cfg.train.on_nonfinite == "skip",
            )
        hooks.fire("run:after")
        with run.averaged():
            run.finish(model)
        return run.summary()


def evaluate_or_predict(cfg: tl.Config, recipe: tl.Recipe, accelerator: Accelerator) -> Any:
    results = tl.Results(cfg, recipe)
    loader = recipe.build_loader(recipe.build_data(), cfg.eval.split)
    model = recipe.build_model()
    tl.load_weights(model, results.weights)
    if cfg.mode == "eval":
        hooks = recipe.build_hooks(model)
        metrics = tl.evaluate(model, loader, accelerator, hooks=hooks, **recipe.eval_functions)
        return results.write_metrics(metrics)
    outputs = tl.predict(model, loader, accelerator, predict_fn=recipe.require("predict"))
    return results.write_predictions(outputs)


def export(cfg: tl.Config, recipe: tl.Recipe, accelerator: Accelerator) -> Any:
    results = tl.Results(cfg, recipe, exports=True)
    model = recipe.build_model()
    tl.load_weights(model, results.weights)
    return results.write_export(model)


def main(argv: Sequence[object] | None = None) -> Any:
    """It can be called from Python, again and again, and returns the run's summary."""
    cfg = tl.parse_config(tl.Config, script=__file__, argv=argv)
    work = {"train": train, "export": export}.get(cfg.mode, evaluate_or_predict)
    return tl.launch(work, cfg)


if __name__ == "__main__":
    with tl.clean_exit():
        main()
