from gshard_moe.serving.languages import _by_usual_code


def test_each_of_nllbs_codes_is_listed_once():
    codes = ["deu_Latn", "zho_Hans", "zho_Hant", "pes_Arab", "prs_Arab", "aka_Latn", "twi_Latn"]
    found = _by_usual_code(codes)
    assert sorted(found.values()) == sorted(codes)
    usual = {"de": "deu_Latn", "zh": "zho_Hans", "zh-Hant": "zho_Hant", "fa": "pes_Arab"}
    assert usual.items() <= found.items()
