"""`promptwire batch`: run a JSON Lines file of prompts."""

import asyncio
from contextlib import aclosing
from typing import Unpack

import click

from promptwire import batch
from promptwire._cli.options import ModelOptions, SamplingOptions, model_options, sampling_options
from promptwire._terminal import printable
from promptwire.inputs import SamplingParams
from promptwire.inputs._json import decode, params_from_fields, parse

_SHOWN_ERRORS = 5
_COUNT = click.IntRange(1)


@click.command()
@click.argument(
    "source", metavar="IN", type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@click.option("-o", "--output", metavar="OUT", help="The results. A run resumes from this file.")
@click.option("--check", is_flag=True, help="Only check the lines and count their tokens.")
@click.option("--overwrite", is_flag=True, help="Start again, whatever OUT holds.")
@model_options
@sampling_options()
@click.option("--sampling-params", "fields", metavar="JSON", help="Any other sampling parameters.")
@click.option("--prompt-column", metavar="NAME", help="The dataset's column that holds the prompt.")
@click.option("--max-length", type=_COUNT, metavar="N", help="The limit on a prompt's tokens.")
@click.option("--truncate", type=click.Choice(["left", "right"]), help="Cut a longer prompt here.")
@click.option(
    "--concurrency",
    type=_COUNT,
    metavar="N",
    default=batch.DEFAULT_CONCURRENCY,
    show_default=True,
    help="Lines at once for each engine.",
)
@click.option(
    "--skip-line",
    "skip_lines",
    type=_COUNT,
    multiple=True,
    metavar="N",
    help="Give this line an error record, and do not send it. Repeatable.",
)
@click.option("--progress/--no-progress", default=True, help="Show a progress bar.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster, or on `auto`.")
@click.option(
    "--ray-actors", type=_COUNT, metavar="N", help="Engines to run.  [default: one a GPU]"
)
@click.option("--ray-cpus", type=click.FloatRange(0), metavar="X", help="CPUs for each actor.")
@click.option("--ray-gpus", type=click.FloatRange(0), metavar="X", help="GPUs for each actor.")
def command(
    source: str,
    output: str | None,
    check: bool,
    model: ModelOptions,
    sampling: SamplingOptions,
    fields: str | None,
    address: str | None,
    ray_actors: int | None,
    ray_cpus: float | None,
    ray_gpus: float | None,
    **options: Unpack[batch.RunOptions],
) -> None:
    """Run a JSON Lines, OpenAI batch or Parquet file, and resume after a crash.

    Each line of IN is a prompt, such as {"prompt": "Hi", "id": 1}. OUT gets a result for each, in
    order. A bad line gets an error record, and the exit status is then 1.
    """
    if address is None and (ray_actors, ray_cpus, ray_gpus) != (None, None, None):
        raise click.UsageError("--ray-actors, --ray-cpus and --ray-gpus need --ray")
    params = _params(model, sampling, fields)
    if check:
        summary = batch.check_batch(
            model.preprocessor(),
            source,
            params,
            max_length=options["max_length"],
            truncate=options["truncate"],
            prompt_column=options["prompt_column"],
            progress=options["progress"],
            on_error=_show_error,
        )
        click.echo(
            f"{summary.rows:,} prompts, {summary.failed:,} bad; {summary.prompt_tokens:,} tokens "
            f"in all, {summary.longest_prompt:,} in the longest"
        )
        raise click.exceptions.Exit(1 if summary.failed else 0)
    if output is None:
        raise click.UsageError(
            "give the results' file with -o, or only check the input with --check"
        )

    if address is None:
        summary = asyncio.run(_run_locally(model, source, output, params, options))
    else:
        from promptwire.ray import run_batch

        resources = {"num_cpus": ray_cpus, "num_gpus": ray_gpus}
        summary = run_batch(
            model.name,
            source,
            output,
            params,
            address=address,
            actors=ray_actors,
            actor_options={key: value for key, value in resources.items() if value is not None},
            bridge_options=model.bridge_keywords(),
            **options,
        )
    _report(summary, output)


def _params(model: ModelOptions, sampling: SamplingOptions, text: str | None) -> SamplingParams:
    params = sampling.params(None, model.profile)
    if text is None:
        return params
    flag = "--sampling-params"
    fields = decode(parse(text, flag), flag)
    if isinstance(fields, dict) and (both := sorted(fields.keys() & sampling.given.keys())):
        raise click.UsageError(f"{both[0]} is set by its own flag and by {flag}; give one of them")
    changed = params_from_fields(fields, flag, params)
    return changed.replace(extra_args={**params.extra_args, **changed.extra_args})


async def _run_locally(
    model: ModelOptions, source: str, output: str, params: SamplingParams, options: batch.RunOptions
) -> batch.BatchSummary:
    async with aclosing(model.async_bridge()) as bridge:
        return await batch.run_batch_async(bridge, source, output, params, **options)


def _show_error(error: batch.LineError) -> None:
    click.echo(printable(f"line {error.line}: {' '.join(error.message.splitlines())}"), err=True)


def _report(summary: batch.BatchSummary, output: str) -> None:
    for error in summary.errors[:_SHOWN_ERRORS]:
        _show_error(error)
    earlier = f" ({summary.resumed:,} from an earlier run)" if summary.resumed else ""
    click.echo(
        printable(
            f"{summary.rows:,} rows in {output}{earlier}; {summary.prompt_tokens:,} prompt tokens, "
            f"{summary.generated_tokens:,} generated"
        ),
        err=True,
    )
    if summary.failed:
        raise click.ClickException(
            f"{summary.failed:,} of {summary.rows:,} lines are bad; {output} has an error for each"
        )
