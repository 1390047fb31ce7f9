"""What an evaluation returns, which shows as a table in a terminal and as the report in a notebook."""

import html
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sprout_hf.storage import Json
from sprout_hf.tasks.evaluation.report import ReportLayout, commonest_confusions, confusion_table, tag_table
from sprout_hf.utils.display import counted, format_table, printable

_PRINTED_TAGS = 12  # the commonest; the page has them all


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Mapping[str, float]):
    """The last model's scores by name. `report` has all that the report's JSON has, such as intervals and answers."""

    report: Json
    layout: ReportLayout

    def __getitem__(self, name: str) -> float:
        score = self.report["models"][-1]["scores"][name]
        return score["value"] if isinstance(score, dict) else score

    def __iter__(self) -> Iterator[str]:
        return iter(self.report["models"][-1]["scores"])

    def __len__(self) -> int:
        return len(self.report["models"][-1]["scores"])

    def __repr__(self) -> str:
        best = self.report["models"][self.report["best_model"]]
        data = f"{counted(len(best['samples']), 'prompt')} of {self.report['settings']['prompts']}"
        parts = [format_table(self.layout.comparison(self.report)), f"On {data}. Brackets are 95% intervals."]
        confusion = best.get("confusion", {})
        table = confusion_table(confusion) or commonest_confusions(confusion, 5)
        if table:
            parts.append(f"The labels of {best['name']}:\n{format_table(table)}")
        others = (tag_table(self.report)[: _PRINTED_TAGS + 1], self.layout.groups(self.report))
        parts += map(format_table, filter(None, (*others, self.layout.ranking(self.report))))
        parts.append("\n".join(self.layout.verdicts(self.report)))
        step = self.report.get("next_step")
        if step:
            parts.append(f"Next: {step['advice']}\n{textwrap.indent(step['command'], '    ')}")
        return printable("\n\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        """Show the report's page in a frame, which keeps its style out of the notebook."""
        page = html.escape(self.layout.render(self.report))
        return f'<iframe sandbox title="Evaluation" width="100%" height="700" srcdoc="{page}"></iframe>'
