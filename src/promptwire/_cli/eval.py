"""`promptwire eval`: run an llm-jp-eval-inference config."""

from typing import Any

import click

from promptwire._cli.options import engine_options
from promptwire._cli.streams import EXISTING_FILE, report
from promptwire._terminal import printable

_SHOWN_ERRORS = 3


@click.command()
@click.argument("config", type=EXISTING_FILE)
@click.option("-m", "--model", metavar="MODEL", help="Replaces the config's model and tokenizer.")
@click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="NAME=VALUE",
    help="Change a setting, such as runner.tp=2. VALUE is YAML. Repeatable.",
)
@engine_options
@click.option(
    "--concurrency", type=click.IntRange(1), metavar="N", help="Samples at once.  [default: 128]"
)
@click.option("--overwrite", is_flag=True, help="Start again, whatever the output folder holds.")
@click.option("--progress/--no-progress", default=True, help="Show a progress bar.")
def command(
    config: str,
    model: str | None,
    changes: tuple[str, ...],
    engine: dict[str, Any],
    concurrency: int | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """Run an llm-jp-eval-inference config, and resume after a crash.

    For each NAME.eval-prompt.json that CONFIG lists, it writes NAME.eval-generated.json.
    """
    from promptwire.evaluation import run_evaluation

    options = engine if concurrency is None else engine | {"concurrency": concurrency}
    summary = run_evaluation(
        config,
        model=model,
        overrides=dict(map(_change, changes)),
        overwrite=overwrite,
        progress=progress,
        notify=lambda note: report(f"note: {note}"),
        **options,
    )
    for name, dataset in summary.datasets.items():
        for error in dataset.errors[:_SHOWN_ERRORS]:
            report(f"{name}: samples[{error.line - 1}]: {error.message}")
        click.echo(printable(str(summary.output_dir / f"{name}.eval-generated.json")))
    if summary.failed:
        total = sum(dataset.rows for dataset in summary.datasets.values())
        raise click.ClickException(
            f"{summary.failed:,} of {total:,} samples are bad; each has a generation_error"
        )


def _change(text: str) -> tuple[str, object]:
    from promptwire._config.settings import parse_settings

    name, equals, value = text.partition("=")
    if not (name and equals):
        raise click.UsageError(f"--set takes NAME=VALUE, not {text!r}")
    # YAML would take a leading * for an alias, and a glob is far more likely.
    if value.startswith("*"):
        return name, value
    return name, parse_settings(f"value: {value}", "YAML", f"--set {name}")["value"]
