"""YAML in which no key is given twice, and whose aliases do not multiply beyond reason."""

from typing import Any

import yaml

_MOST_ADDED_BY_ALIASES = 1_000_000  # characters


def load_yaml(text: str | bytes) -> Any:
    """Raises a `yaml.YAMLError` that names the line."""
    try:
        return yaml.load(text, _StrictLoader)
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, or an alias holds itself") from None
    except ValueError as error:  # such as a date in the 13th month
        raise yaml.YAMLError(str(error)) from error


class _StrictLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """The checks come first, as PyYAML expands merge keys while it constructs."""
        self._sizes: dict[yaml.Node, int] = {}
        self._added = 0
        self._expanded_size(node)
        return super().construct_document(node)

    def _expanded_size(self, node: yaml.Node) -> int:
        if node in self._sizes:
            self._added += self._sizes[node]
            if self._added > _MOST_ADDED_BY_ALIASES:
                raise yaml.YAMLError(
                    f"its aliases, such as that of line {node.start_mark.line + 1}, expand to over "
                    f"{_MOST_ADDED_BY_ALIASES:,} characters"
                )
        elif isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            self._sizes[node] = 1 + sum(self._expanded_size(part) for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            self._sizes[node] = 1 + sum(map(self._expanded_size, node.value))
        else:
            self._sizes[node] = 1 + len(node.value)
        return self._sizes[node]


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise yaml.YAMLError(f"`{key.value}` is given twice, on lines {lines[key.value]} and {line}")
            lines[key.value] = line
