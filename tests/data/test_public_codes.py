import pytest

from gshard_moe.data.languages import closest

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
