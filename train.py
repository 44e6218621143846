"""Train, evaluate or predict with a recipe. Copy this file and change it, the step too.

accelerate launch train.py                                   the quick start
accelerate launch train.py --recipe my.py --optimizer.lr 3e-4
python train.py --help                                       every setting
"""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

import trainlib as tl

if TYPE_CHECKING:  # torch is imported only once the config is known to be sound.
    from accelerate import Accelerator

log = logging.getLogger("trainlib")


def train_step(
    model: Any, batch: tl.GlobalBatch, optimizer: Any, accelerator: Accelerator, **options: Any
) -> dict[str, Any]:
    """One update. Add a teacher, a penalty or noise here: docs/step.md shows how."""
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


def train(
    cfg: tl.Config, recipe: tl.Recipe, data: dict[str, Any], run: tl.Run, accelerator: Accelerator
) -> None:
    # Build. Every mistake that can be known by now is reported before anything is written.
    loader = recipe.build_loader(data, "train", training=True)
    progress = recipe.progress
    progress.plan(loader.steps_per_epoch, epochs=cfg.train.epochs, max_steps=cfg.train.max_steps)
    model = recipe.build_model()
    if cfg.init_from and not run.checkpoint:
        tl.load_weights(model, cfg.init_from, strict=False)

    score: Any = partial(tl.evaluate, model, **recipe.eval_functions)
    extra = {name: recipe.build_loader(data, name) for name in cfg.eval.extra_splits}
    evaluate = None
    if "val" in data or cfg.needs_validation:
        evaluate = partial(score, recipe.build_loader(data, cfg.eval.split), accelerator)
        run.best.check(evaluate, recipe.compute_metrics)
    else:
        log.info(f"There is no 'val' among the splits ({', '.join(data)}): not validating.")

    optimizer = recipe.build_optimizer(model)
    scheduler = tl.build_scheduler(
        optimizer,
        total_steps=progress.total_steps,
        steps_per_epoch=progress.steps_per_epoch,
        **cfg.scheduler,
    )
    prepared = tl.prepare_model(
        model, recipe.compute_loss, accelerator, compile=cfg.train.compile, return_dict=True
    )
    step_fn = recipe.step_fn(model, loader, default=train_step)
    ema = tl.ModelEma(model, decay=cfg.train.ema_decay) if cfg.train.ema_decay else None
    hooks = tl.Hooks(
        model=model,
        optimizer=optimizer,
        accelerator=accelerator,
        progress=progress,
        info=recipe.info,
    )
    hooks.register(recipe.module, model)

    # Resume. Anything with a state_dict that you add here is saved and restored too.
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
    if not run.resume({**state, "loader": loader}):
        return

    # Periodic work: it runs between steps in this order, and once more at the end.
    interrupts = tl.Interrupts(hooks, time_limit=cfg.train.time_limit)
    reporter = tl.Reporter(run, hooks, loader, cfg.log)

    @hooks.every(cfg.eval.every, at_start=cfg.eval.at_start)
    def validate() -> None:
        if evaluate is None:
            return
        with run.averaged():
            others = {name: score(each, accelerator, hooks=hooks) for name, each in extra.items()}
            metrics = evaluate(hooks=hooks)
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

    # Train.
    with interrupts:
        try:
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
        except tl.Interrupted as stop:
            run.interrupted(stop)
            raise
        hooks.fire("run:after")
        with run.averaged():
            run.finish(model)


def evaluate_or_predict(cfg: tl.Config, recipe: tl.Recipe, accelerator: Accelerator) -> Any:
    results = tl.Results(cfg, recipe)
    loader = recipe.build_loader(recipe.build_data(), cfg.eval.split)
    model = recipe.build_model()
    tl.load_weights(model, results.weights)
    if cfg.mode == "eval":
        hooks = tl.Hooks(progress=recipe.progress, info=recipe.info)
        hooks.register(recipe.module, model)
        metrics = tl.evaluate(model, loader, accelerator, hooks=hooks, **recipe.eval_functions)
        return results.write_metrics(metrics)
    outputs = tl.predict(model, loader, accelerator, predict_fn=recipe.require("predict"))
    return results.write_predictions(outputs)


def launch(cfg: tl.Config) -> Any:
    accelerator = tl.build_accelerator(
        precision=cfg.train.precision,
        deterministic=cfg.train.deterministic,
        threads=cfg.train.threads,
        timeout=cfg.train.timeout,
        ddp=cfg.train.ddp,
    )
    tl.start_console(cfg.log.level)
    recipe = tl.Recipe(cfg, accelerator)
    if cfg.mode != "train":
        return evaluate_or_predict(cfg, recipe, accelerator)
    data = recipe.build_data()
    with tl.Run(cfg, recipe, data, accelerator) as run:
        train(cfg, recipe, data, run, accelerator)
        return run.summary()


def main(argv: list[str] | None = None) -> dict[str, Any]:
    cfg = tl.parse_config(tl.Config, script=__file__, argv=argv)
    return tl.Run.isolated(launch, cfg)  # It can be called again, and returns the summary.


if __name__ == "__main__":
    with tl.clean_exit():
        main()
