"""A tensor as text and as HTML."""

import html

from outcore.graph.node import Node


def tensor_text(kind: str, node: Node) -> str:
    return f"<{kind} {node.name}, shape {node.shape}, {node.dtype.name}>"


def tensor_html(kind: str, node: Node) -> str:
    return html.escape(tensor_text(kind, node))
