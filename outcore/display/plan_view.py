"""A plan as text and as HTML."""

import html

from outcore.scheduling.plan import PlanData


def plan_text(plan: PlanData) -> str:
    return "\n".join(map(str, plan.stages))


def plan_html(plan: PlanData) -> str:
    return f"<pre>{html.escape(plan_text(plan))}</pre>"
