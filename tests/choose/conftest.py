import pytest

from dask_sampling.choose import compiled


@pytest.fixture(scope="module", params=["compiled", "numpy"], autouse=True)
def _on_both_paths(request):
    if request.param == "compiled" and compiled.loops is None:
        pytest.skip("The package was built without a compiler.")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(compiled, "loops", None)
        yield
