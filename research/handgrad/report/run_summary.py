"""What a sweep of training runs has found, in words."""

import socket
import statistics
from collections.abc import Sequence
from pathlib import Path

from handgrad.bench.sweep.training.record import METRIC_NAMES, Options, RunRecord, in_words, score_figure, score_text
from handgrad.bench.sweep.training.tuning import (
    Repeats,
    Study,
    best_of,
    problem_of,
    rank,
    studies,
    tuning_scores,
    varying,
)
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.system.words import count, figure

_MOST_ROWS = 10


def only(options: Options, names: Sequence[str]) -> Options:
    return {name: options[name] for name in names if name in options}


def rows_name(scored_on: str | None) -> str:
    return "validation" if scored_on == "held-out" else scored_on or ""


def score_name(study: Study) -> str:
    return f"{rows_name(study.finished[0].scored_on)} {METRIC_NAMES[study.metric]}"


def noise_mark(study: Study) -> str:
    return " (noisy)" * any(run.noisy for run in study.finished)


def tuned_on(study: Study) -> str:
    run = study.finished[0]
    return "validation" if run.epochs_scored_on == "validation" else rows_name(run.scored_on)


def edge_notes(study: Study) -> list[str]:
    """For the best options of all, and for the best at each value of each other axis."""
    groups = [group for axis in study.axes if axis != "lr" for group in study.along(axis).values()]
    notes = []
    for best in map(best_of, [study.repeats, *groups]):
        if edge := study.edge(best):
            others = in_words(only(best.options, [axis for axis in study.axes if axis != "lr"]))
            start = f"With {others}, the" if others else "The"
            notes.append(
                f"{start} best learning rate, {best.options['lr']:g}, is the {edge} that was tried. "
                f"Extend the range {'downwards' if edge == 'lowest' else 'upwards'}."
            )
    return list(dict.fromkeys(notes))


def _is_tested(study: Study) -> bool:
    """Whether the scores that are reported are not those that rank the options."""
    return tuned_on(study) != rows_name(study.finished[0].scored_on)


def _row(study: Study, repeats: Repeats) -> list[str]:
    scores, diverged = repeats.scores, len(repeats.runs) - len(repeats.finished)
    seeds = str(len(repeats.runs)) + f", {diverged} diverged" * bool(diverged)
    median, low, high = (score_figure(study.metric, pick(scores)) for pick in (statistics.median, min, max))
    seconds = figure(statistics.median(run.seconds or 0 for run in repeats.finished))
    options = [in_words(only(repeats.options, [axis])).partition(" ")[2] or "–" for axis in study.axes]
    row = [*options, seeds, median, f"{low} to {high}" if len(scores) > 1 else "–", seconds]
    validated = statistics.median(getattr(tuning_scores(run), study.metric) for run in repeats.finished)
    return row + [score_figure(study.metric, validated)] * _is_tested(study)


def _parts(study: Study, problem: str, folder: Path) -> list[Part]:
    ranked = sorted((each for each in study.repeats if each.finished), key=lambda each: each.rank)
    best = min(ranked[0].finished, key=rank)  # a seed also picks the validation rows, so another's may only be easier
    header = [
        *study.axes,
        "seeds",
        f"median {score_name(study)}",
        "range",
        f"seconds with compilation{noise_mark(study)}",
    ]
    header += [f"median validation {METRIC_NAMES[study.metric]}"] * _is_tested(study)
    caption = f"{problem + ': the' if problem else 'The'} best options, ranked on the {tuned_on(study)} rows"
    options = in_words(only(best.options, varying(run.options for each in study.repeats for run in each.runs)))
    host = f" on {best.host}" * (best.host != socket.gethostname())
    score = f"{rows_name(best.scored_on)} {score_text(study.metric, getattr(best, study.metric))}"
    return [
        Table(header, [_row(study, each) for each in ranked[:_MOST_ROWS]], len(study.axes), caption),
        Bullets(edge_notes(study)),
        Paragraph(f"The best run{options and f' ({options})'} has the {score}. Its folder{host} is:"),
        Bullets([str(folder / best.folder)]),
    ]


def problem_names(found: Sequence[Study]) -> list[str]:
    """What tells each study from the others."""
    problems = [problem_of(study.finished[0]) for study in found]
    return [in_words({k: v for k, v in own.items() if any(p.get(k) != v for p in problems)}) for own in problems]


def findings(records: Sequence[RunRecord], folder: Path) -> list[Part]:
    found, diverged = studies(records), sum(record.status == "diverged" for record in records)
    parts = [
        part for study, name in zip(found, problem_names(found), strict=True) for part in _parts(study, name, folder)
    ]
    none_finished = f"{count(diverged, 'run')} diverged, and none finished; try smaller learning rates."
    cut = dict.fromkeys(run.chosen["batch"] for run in records if "batch" in run.chosen and "batch" in run.options)
    notes = [Paragraph(f"There are only {rows:,} training rows, so each larger batch ran as {rows:,}.") for rows in cut]
    return [*notes, *(parts or [Paragraph(none_finished)] * bool(diverged))]
