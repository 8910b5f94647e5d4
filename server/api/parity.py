"""Each field that stock vLLM or a vendor's SDK has on a route is honoured, refused by name, or listed."""

from collections.abc import Iterable
from dataclasses import dataclass

from warmline.server.changes import Change, ChangeKind
from warmline.server.turn import Json, RequestError

_MAX_LISTED = 16

# Those that are handed to vLLM as they are, in all three protocols.
PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "ignore_eos", "min_tokens", "logit_bias", "stop", "priority", "cache_salt"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "structured_outputs", "watermarking"),
    *("stop_token_ids", "include_stop_str_in_output", "include_reasoning", "thinking_token_budget"),
    *("skip_special_tokens", "spaces_between_special_tokens", "media_io_kwargs", "mm_processor_kwargs"),
)
# In a message, these say nothing that the model could use, and clients send them back as they got them.
_BOOKKEEPING = {"id", "index", "type", "logprobs", "parsed", "parsed_arguments", "execution"}
_BOOKKEEPING |= {"eager_input_streaming"}  # as all arguments are
_USUAL = ("auto", "completed", {"type": "direct"}, ["direct"])
_ALL = """model stream tools tool_choice metadata chat_template_kwargs cache_control
    prompt_cache_breakpoint warmline"""
_OPENAI = """parallel_tool_calls prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier user session_id top_logprobs"""


@dataclass(frozen=True)
class Fields:
    """The fields of one route, as words. One that is in none of them is listed too."""

    honoured: str
    ignored: str
    refused: str  # a reply without it would seem to be one with it

    def check(self, body: Json) -> list[Change]:
        """A field that is empty, false or `auto` asks for nothing."""
        honoured = {*PASSED_ON, *f"{_ALL} {self.honoured}".split()}
        asked = [key for key, value in body.items() if key not in honoured and value and value != "auto"]
        if refused := next((key for key in asked if key in self.refused.split()), None):
            raise RequestError(f"{refused}: this server doesn't support it", refused)
        return [Change(ChangeKind.FIELD_IGNORED, key[:64]) for key in asked[:_MAX_LISTED]]

    @property
    def known(self) -> set[str]:
        return {*PASSED_ON, *f"{_ALL} {self.honoured} {self.ignored} {self.refused}".split()}


def unread(fields: Json, place: str) -> list[Change]:
    asked = (
        key for key, value in fields.items() if value and key not in _BOOKKEEPING and value not in _USUAL
    )
    return [Change(ChangeKind.FIELD_IGNORED, f"{place}.{key[:64]}") for key in asked]


def condensed(changes: Iterable[Change]) -> tuple[Change, ...]:
    """A field that many messages have is listed once, at its latest place."""
    others, ignored = list[Change](), dict[str, Change]()
    for change in changes:
        if change.kind != ChangeKind.FIELD_IGNORED:
            others.append(change)
        elif (key := change.where.rpartition("]")[2]) in ignored or len(ignored) < 2 * _MAX_LISTED:
            ignored[key] = change
    return (*ignored.values(), *others)


CHAT = Fields(
    honoured=f"""{_OPENAI} messages max_tokens max_completion_tokens n logprobs response_format
        stream_options reasoning_effort use_beam_search length_penalty truncate_prompt_tokens
        truncation_side prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo
        add_generation_prompt continue_final_message add_special_tokens documents chat_template
        request_id return_tokens_as_token_ids return_token_ids return_weight_versions
        routed_experts_prompt_start return_token_offsets return_prompt_text repetition_detection
        stream_interval""",
    ignored="""audio modalities moderation prediction service_tier store verbosity web_search_options
        functions function_call mm_payload return_mm_kwargs""",
    refused="",
)
RESPONSES = Fields(
    honoured=f"""{_OPENAI} input instructions max_output_tokens reasoning text include store
        previous_response_id conversation context_management truncation""",
    ignored="""access_programs background_options image max_tool_calls moderation service_tier
        storage_routing stream_options personality request_id mm_payload return_mm_kwargs
        enable_response_messages""",
    refused="background prompt previous_input_messages",
)
MESSAGES = Fields(
    honoured="""messages system max_tokens stop_sequences thinking output_config diagnostics
        context_management compaction thread user safety_identifier""",
    ignored="""billing_policy container fallback_credit_token fallbacks inference_geo mcp_servers
        resumption server_timeout_minutes service_tier speed betas user_profile_id workspace_id
        mm_payload return_mm_kwargs""",
    refused="",
)
