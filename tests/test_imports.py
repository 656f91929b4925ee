"""No module imports itself by way of others, not even within a function or for its types."""

import graphlib

import grimp
import pytest


@pytest.mark.parametrize(
    "package", ["propagate", "propagate_kernels", "propagate_pipelines", "propagate_cli"]
)
def test_there_is_no_circle(package):
    imports = grimp.build_graph(package, cache_dir=None)
    graph = {
        module: imports.find_modules_directly_imported_by(module) for module in imports.modules
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
