import pytest

from gshard_moe import UserError
from gshard_moe.config import Direction
from gshard_moe.data.languages import closest
from gshard_moe.data.tokenizers.prompts import Prompts

NLLB = "eng_Latn deu_Latn zho_Hans zho_Hant pes_Arab prs_Arab nob_Latn nno_Latn"
NLLB += " srp_Cyrl arb_Arab arb_Latn tgl_Latn por_Latn kor_Hang pbt_Arab"


@pytest.mark.parametrize(
    ("wanted", "code"),
    {
        **{"de": "deu_Latn", "German": "deu_Latn", "deu_Latn": "deu_Latn", "pt-BR": "por_Latn"},
        **{"zh": "zho_Hans", "zh-TW": "zho_Hant", "fa": "pes_Arab", "ar": "arb_Arab"},
        **{"no": "nob_Latn", "tl": "tgl_Latn", "sr-Latn": None, "gsw": None},
        **{"ko-KR": "kor_Hang", "ps": "pbt_Arab"},
    }.items(),
)
def test_users_write_the_usual_codes(wanted, code):
    assert closest(wanted, NLLB.split()) == code


def test_a_code_that_names_its_script_is_preferred():
    assert closest("zh", ["cmn", "cmn_Hans", "cmn_Hant", "yue"]) == "cmn_Hans"


MANY = "ara bos_Latn cmn cmn_Hans cmn_Hant fuc fuv hrv nob nob_Hebr srp_Cyrl srp_Latn"
MANY += " yue yue_Hant zho zho_Hans zho_Hant"  # some of opus-mt-en-mul's


@pytest.mark.parametrize(
    ("wanted", "codes", "code"),
    [
        ("pt_br", "pt pt_br pt_BR pt_PT", "pt_br"),
        ("pt_BR", "pt pt_br pt_BR pt_PT", "pt_BR"),
        ("pt-br", "pt pt_br pt_BR pt_PT", "pt_br"),
        ("pt-BR", "pt pt_br pt_BR pt_PT", "pt_BR"),
        ("PT-br", "pt pt_br pt_BR pt_PT", "pt_BR"),
        ("pt-BR", "pob por", "pob"),
        ("pt-PT", "pob por", "por"),
        ("pt", "pob por", "por"),
        ("zh", MANY, "cmn_Hans"),
        ("zh-TW", MANY, "cmn_Hant"),
        ("zho", MANY, "zho"),
        ("ff", MANY, "fuc"),
        ("hr", MANY, "hrv"),
        ("hr", "sh", "sh"),
        ("bs", "hbs", "hbs"),
        ("sr-Latn", "hbs", "hbs"),
        ("nso", "nl no ns", "ns"),
        ("Northern Sotho", "nl no ns", "ns"),
        ("ak", "aka_Latn twi_Latn", "aka_Latn"),
        ("tw", "aka_Latn twi_Latn", "twi_Latn"),
        ("hi-Latn", "hi", None),
        ("sl", "sh", None),
    ],
)
@pytest.mark.parametrize("writes", [False, True])
def test_the_codes_of_other_models(wanted, codes, code, writes):
    assert closest(wanted, codes.split(), writes=writes) == code
    assert closest(wanted, codes.split()[::-1], writes=writes) == code


@pytest.mark.parametrize(
    ("language", "code"),
    [("zh-TW", "zho"), ("zh-Hant", "zh"), ("yue", "zho"), ("nn", "no"), ("arz", "ara")],
)
def test_a_wide_code_is_read_but_not_written(language, code):
    reader = Prompts.find("marian", [], {"source_lang": code, "target_lang": "en"})
    assert reader.source_code(language) == code
    writer = Prompts.find("marian", [], {"source_lang": "en", "target_lang": code})
    with pytest.raises(UserError, match="does not write"):
        writer.target_code(language)


def test_a_real_choice_is_left_to_the_user():
    with pytest.raises(UserError, match="could be pt_BR or pt_PT"):
        closest("pt", ["pt_BR", "pt_PT"])


def test_a_stored_run_keeps_its_tokens():
    brazilian = Direction("en", "pt-BR")
    new = Prompts.find("marian", [">>por<<", ">>pob<<"], {"source_lang": "en"})
    assert new.extended([brazilian]).source_prefix(brazilian) == ">>pob<<"
    stored = Prompts("tag", ">>{}<<", ["en"], ["por", "pob"])
    assert stored.extended([brazilian]) == stored and stored.source_prefix(brazilian) == ">>por<<"
    assert stored.target_code("pob") == "pob"

    codes = ["en", "ns", "zh", "nso", "zh-TW"]  # it was given tokens for the last two
    stored = Prompts("forced", "__{}__", codes, codes)
    added = Direction("zh-TW", "nso")
    assert stored.extended([added]) == stored
    assert (stored.source_prefix(added), stored.forced_token("nso")) == ("__zh-TW__", "__nso__")
