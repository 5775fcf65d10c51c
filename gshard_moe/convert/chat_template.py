"""The prompt with which an imported LLM is asked to translate."""

import json
import re
import time
from typing import Any

import jinja2.sandbox

from gshard_moe.config.data import PLAIN_PROMPT
from gshard_moe.data.tokenizers.tokenizer_files import CHAT_TEMPLATE, TokenizerFiles
from gshard_moe.errors import UserError

_REQUEST = "Translate this {source_lang} text into {target_lang}:\n{source}"
_WITHOUT_CHAT = "{source_lang}: {source}\n{target_lang}:"
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # which only marks the reply


def default_prompt(tokenizer: TokenizerFiles) -> str:
    """Our request in the model's chat template, which is rendered this once, in a sandbox."""
    if not (template := _template(tokenizer)):
        return _WITHOUT_CHAT
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False)
    tokens = {role: tokenizer.token(role) or "" for role in ("bos_token", "eos_token")}
    try:
        prompt = sandbox.from_string(_GENERATION_TAG.sub("", template)).render(
            messages=[{"role": "user", "content": _REQUEST}],
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_refuse,
            strftime_now=time.strftime,
            **tokens,
        )
        if PLAIN_PROMPT not in prompt:
            _refuse("it leaves out the user's message")
    except Exception as error:  # a template can raise any kind
        raise UserError(
            f"The model's chat template cannot be used: {error}. Give a prompt of your own with "
            "--set data.prompt=..."
        ) from None
    return prompt


def _template(tokenizer: TokenizerFiles) -> Any:
    if CHAT_TEMPLATE in tokenizer.files:
        return tokenizer.files[CHAT_TEMPLATE].decode("utf-8-sig", "replace")
    found = tokenizer.config.get("chat_template")
    if isinstance(found, list):
        return next((own.get("template") for own in found if own.get("name") == "default"), None)
    return found


def _refuse(reason: str) -> None:
    raise jinja2.TemplateError(reason)
