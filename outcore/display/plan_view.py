"""A plan as text and as HTML."""

from __future__ import annotations

import textwrap

from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.display.rendering import render
from outcore.display.stage_diagram import stage_diagram
from outcore.scheduling.planning.summary import PlanData, StagePlan

_WIDTH = 100
_MOST_ROWS = 24
_MOST_REMARKS = 8
_COLUMNS = "#", "stage", "shape", "tile", "tiles", "tasks", "memory", "flops", "read", "written"
_WORDY_COLUMNS = 4  # These come first, and are aligned left.
_BOUND = "≤"


def plan_text(plan: PlanData) -> str:
    """Describe a plan as text, with a row for each stage."""
    by_time = sorted(range(len(plan.stages)), key=lambda at: -plan.stages[at].seconds)
    shown, hidden = sorted(by_time[:_MOST_ROWS]), len(by_time[_MOST_ROWS:])
    rows = [_format_row(position, plan.stages[position], compact=True) for position in shown]
    lines = [f"Plan {_write_heading(plan)}", "", *_format_table(rows)]
    if hidden:
        lines.append(f"... and {wording.counted(hidden, 'quicker stage')}; see plan.stages")
    lines += ["", *(f"{name:<13}{value}" for name, value in _list_totals(plan).items())]
    if notes := _list_notes(plan):
        lines += ["", *(textwrap.fill(note, _WIDTH) for note in notes)]
    return "\n".join(lines)


def plan_html(plan: PlanData) -> str:
    """Describe a plan as HTML, with a diagram of its stages."""
    return render(
        "plan.html",
        heading=_write_heading(plan),
        totals=_list_totals(plan),
        memory_percent=round(100 * plan.peak_memory / plan.memory),
        stages=plan.stages,
        diagram=stage_diagram(plan.stages),
        columns=_COLUMNS,
        wordy_columns=_WORDY_COLUMNS,
        rows=[
            _format_row(position, stage, compact=False)
            for position, stage in enumerate(plan.stages)
        ],
        notes=_list_notes(plan),
    )


def _write_heading(plan: PlanData) -> str:
    where = wording.counted(plan.threads, "thread")
    if plan.workers:
        where = f"{wording.counted(plan.workers, 'worker')} of {where}"
    tasks = wording.counted(sum(stage.tasks for stage in plan.stages), "task")
    return f"for {where}: {wording.counted(len(plan.stages), 'stage')}, {tasks}"


def _list_totals(plan: PlanData) -> dict[str, str]:
    def mark(number: int) -> str:
        return f"{_BOUND} " if number and any(stage.is_bound for stage in plan.stages) else ""

    memory = f"{format_bytes(plan.peak_memory)} of {format_bytes(plan.memory)}"
    if plan.workers:
        memory += f" a worker, and {format_bytes(plan.driver_memory)} in the driver"
    return {
        "memory": memory,
        "time": f"about {wording.duration(plan.seconds)}",
        "arithmetic": mark(plan.flops) + wording.flops(plan.flops),
        "read": mark(plan.bytes_read) + format_bytes(plan.bytes_read),
        "written": mark(plan.bytes_written) + format_bytes(plan.bytes_written),
        "scratch disk": mark(plan.scratch_bytes) + format_bytes(plan.scratch_bytes),
    } | ({"requests": f"about {plan.requests:,}"} if plan.requests else {})


def _list_notes(plan: PlanData) -> list[str]:
    notes = list(dict.fromkeys(plan.remarks))
    if len(notes) > _MOST_REMARKS:
        notes[_MOST_REMARKS:] = [f"... and {len(notes) - _MOST_REMARKS} more; see plan.remarks"]
    if any(stage.is_bound for stage in plan.stages):
        notes.append(f"{_BOUND} marks a bound or an estimate: the work depends on unread values.")
    return notes


def _format_row(position: int, stage: StagePlan, compact: bool) -> list[str]:
    def dimensions(shape: tuple[int, ...]) -> str:
        text = wording.dimensions(shape)
        return text.replace(",", "").replace(" ", "") if compact else text

    def amount(number: int, text: str) -> str:
        return _BOUND * stage.is_bound + text if number else "-"

    return [
        str(position + 1),
        stage.name,
        dimensions(stage.shape),
        dimensions(stage.tile) if stage.shape else "-",
        f"{stage.tiles:,}",
        f"{stage.tasks:,}",
        format_bytes(stage.task_memory),
        amount(stage.flops, wording.flops(stage.flops).removesuffix("FLOP").strip()),
        amount(stage.bytes_read, format_bytes(stage.bytes_read)),
        amount(stage.bytes_written, format_bytes(stage.bytes_written)),
    ]


def _format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    gap = " " if sum(widths) + 2 * (len(widths) - 1) > _WIDTH else "  "
    while sum(widths) + len(gap) * (len(widths) - 1) > _WIDTH:
        widths[max(range(_WORDY_COLUMNS), key=widths.__getitem__)] -= 1

    def cell(column: int, text: str) -> str:
        width = widths[column]
        text = text if len(text) <= width else text[: width - 1] + "…"
        return text.ljust(width) if column < _WORDY_COLUMNS else text.rjust(width)

    table = [_COLUMNS, ["-" * width for width in widths], *rows]
    return [gap.join(cell(*each) for each in enumerate(row)) for row in table]
