"""Whisper on real vLLM. The last test kills the engine that they share."""

import pytest

from promptwire import EngineError, SamplingParams
from promptwire.testing.conformance import SpeechConformance
from support.media import SPOKEN_WAV, spoken_samples
from support.models import WHISPER
from support.real_vllm import engine_processes, still_running, vllm_bridge

pytestmark = pytest.mark.engines

GREEDY = SamplingParams(temperature=0, max_tokens=30)
SPEECH = {"prompt": "", "multi_modal_data": {"audio": SPOKEN_WAV}}


@pytest.fixture(scope="module")
def bridge():
    with vllm_bridge(WHISPER, {"max_num_seqs": 4}) as bridge:
        yield bridge


class TestConformance(SpeechConformance):
    def test_a_stereo_wav_gives_the_transcript_of_transformers(self, bridge, reference):
        features = reference.processor(spoken_samples(), sampling_rate=16_000, return_tensors="pt")
        (ids,) = reference.model.generate(**features, language="en", task="transcribe")
        expected = reference.decode(ids).strip()
        assert "window" in expected
        assert bridge.complete(SPEECH, GREEDY).text.strip() == expected

    def test_earlier_context_gets_no_second_start_token(self, bridge, reference):
        start = "<|startofprev|> A door.<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        ids = reference.encode(start, first=False)
        params = GREEDY.replace(max_tokens=3, logprobs=0)
        result = bridge.complete({"encoder_prompt": SPEECH, "decoder_prompt": ids}, params)
        features = reference.processor(spoken_samples(), sampling_rate=16_000, return_tensors="pt")
        self.assert_greedy(result, reference.decoder_logits(ids, result.token_ids, **features))


@pytest.mark.timeout(120)
def test_a_dead_engine_is_an_error_for_the_open_request_and_the_next(bridge):
    processes = engine_processes()
    stream = bridge.generate(SPEECH, GREEDY.replace(max_tokens=400, ignore_eos=True))
    next(stream)
    next(process for process in processes if "EngineCore" in process.name()).kill()
    with pytest.raises(EngineError, match="has died"):
        list(stream)
    with pytest.raises(EngineError, match="has died"):
        bridge.complete(SPEECH, GREEDY)
    bridge.close()
    assert still_running(processes, seconds=30) == []
