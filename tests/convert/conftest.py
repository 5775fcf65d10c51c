import functools

import pytest

import gshard_moe


@pytest.fixture(scope="session")
def public(tmp_path_factory):
    """Gives a random public model's folder, and the run folder that it was imported to."""
    from tests.convert import public_llms, public_models

    @functools.cache
    def made(name):
        base = tmp_path_factory.mktemp(name)
        maker = public_llms if name in public_llms.LLMS else public_models
        gshard_moe.import_model(maker.make(name, base / "theirs"), base / "ours")
        return base / "theirs", base / "ours"

    with pytest.MonkeyPatch.context() as patch:
        experts = public_models.transformers.models.nllb_moe.modeling_nllb_moe.NllbMoeExperts
        patch.setattr(experts, "forward", public_models.repaired_experts)
        yield made
