"""One added sentence, which the proposer model writes from a cluster of failures and their reasons."""

from dataclasses import replace

from promptvet.analysis.failures import clusters
from promptvet.evaluation.outcome import Outcome
from promptvet.search.proposers.asking import Request, ask, feedback
from promptvet.search.proposers.context import Context
from promptvet.search.trial import Proposal
from promptvet_metrics.values import quote


def propose(context: Context, count: int) -> list[Proposal]:
    if not context.task.ask_proposer:
        return []
    recipe, chosen = context.parent.recipe, _drawn_clusters(context)[:count]
    texts = [recipe.parts[name].instruction_with_rules for name, _ in chosen]
    requests = [
        Request("WriteRule", {"instruction": text, "failures": feedback(context, cluster)})
        for text, (_, cluster) in zip(texts, chosen, strict=True)
    ]
    proposals = []
    for (name, _), answer in zip(chosen, ask(context, requests, texts), strict=True):
        part, rule = recipe.parts[name], answer.text
        if answer.problem or part.syntax.escape(rule) in part.instruction_with_rules:
            proposals.append(Proposal(None, answer.problem or f"the instruction already says {quote(rule)}"))
        else:
            child = recipe.with_part(name, replace(part, rules=(*part.rules, rule)))
            proposals.append(Proposal(child, context.describe(name, f"adds {quote(rule)}")))
    return proposals


def _drawn_clusters(context: Context) -> list[tuple[str, list[Outcome]]]:
    """Each with its part. Broken vetoes come first; after them, a larger cluster is more likely to come early."""
    found = clusters(context.blamed(), context.task.labels)
    draws = {kind: (kind.breaks_a_veto, context.random.random() ** (1 / len(each))) for kind, each in found.items()}
    return [(kind.part, found[kind]) for kind in sorted(found, key=draws.__getitem__, reverse=True)]
