"""What is public. A name here stays for ever, so add one only when users need it."""

import importlib
import pkgutil

import pytest

import promptwire

PUBLIC = {
    "promptwire": """
        AsyncBridge AsyncSession Bridge Capabilities ChatMessage ChatPrompt ContentPart
        ContextLengthError DataPrompt DecoderInputs DecoderOnlyInputs DecoderOnlyPrompt
        DecoderPrompt Delta EmbeddingEngine EmbedsInputs EmbedsPrompt EncoderDecoderInputs
        EncoderDecoderPrompt EncoderInputs EncoderPrompt Engine EngineError EngineOutput
        EngineRequest EngineSetup ExplicitEncoderDecoderPrompt IOProcessor InputError
        InputPreprocessor Likelihood Limits MediaCacheStats ModelInfo MultiModalDataDict
        MultiModalEncDecInputs MultiModalInputs MultiModalUUIDDict Output ParseError ParsedReply
        PlaceholderRange ProcessorInputs Prompt PromptType PromptwireError Result SamplingParams
        ScoringEngine Session SessionEngine SingletonInputs SingletonPrompt StreamingInput
        StructuredOutputs TextPrompt TokenInputs TokensPrompt ToolCall TrainingExample Turn
        UnsupportedError collate embeds_inputs from_json json_schema to_json token_inputs
        validate_prompt
    """,
    "promptwire.inputs": """
        ChatMessage ChatPrompt ContentPart ContextLengthError DataPrompt DecoderInputs
        DecoderOnlyInputs DecoderOnlyPrompt DecoderPrompt EMBEDDING_ID EmbedsInputs EmbedsPrompt
        EncoderDecoderInputs EncoderDecoderPrompt EncoderInputs EncoderPrompt EngineError
        ExplicitEncoderDecoderPrompt InputError Limits MultiModalDataDict MultiModalEncDecInputs
        MultiModalInputs MultiModalUUIDDict PlaceholderRange ProcessorInputs Prompt PromptType
        PromptwireError SamplingParams SingletonInputs SingletonPrompt StreamingInput
        StructuredOutputs TextPrompt TokenInputs TokensPrompt ToolCall UnsupportedError
        decoder_side embeds_inputs from_json ids_of json_schema prompt_side to_json token_inputs
        validate_prompt
    """,
    "promptwire.preprocess": """
        IOProcessor InputPreprocessor MediaCacheStats ModelInfo ParsedReply ParseError
        TrainingExample collate
    """,
    "promptwire.engine_bridge": """
        AsyncBridge AsyncSession Bridge BridgeOptions Capabilities Delta EmbeddingEngine Engine
        EngineOutput EngineRequest EngineSetup Feature FinishReason Output Result ScoringEngine
        Session SessionEngine Turn auto_engine CachingEngine Likelihood LikelihoodEngine
        LogprobsMode SleepingEngine Weights WeightsEngine
    """,
    "promptwire.batch": """
        BatchSummary LineError check_batch run_batch run_batch_async
    """,
    "promptwire.evaluation": """
        EvaluationSummary run_evaluation
    """,
    "promptwire.integrations": "",
    "promptwire.integrations.lm_eval": "PromptwireLM",
    "promptwire.integrations.trl": "rollout_func",
    "promptwire.profiles": """
        FlanT5 Gemma Generation MiniLM ModelProfile SmolLM2 SmolVLM Whisper find_profile
    """,
    "promptwire.ray": """
        Generate run_batch
    """,
    "promptwire.server": """
        Endpoint RequestLimits Trajectory load_trajectories serve
    """,
    "promptwire.tgi": """
        GenerateResponse RequestLimits StreamResponse create_app text_generation
    """,
    "promptwire.testing": """
        ScriptedEngine ScriptedReply
    """,
    "promptwire.testing.conformance": """
        EncoderDecoderConformance EngineConformance ScoreConformance SpeechConformance
        VisionConformance save_lora_adapter
    """,
    "promptwire.testing.strategies": """
        audio_clips chat_prompts data_prompts embeds_prompts encoder_decoder_prompts images
        invalid_prompts prompts sampling_params streaming_inputs text_prompts tokens_prompts
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_exactly_these_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [export for export in module.__all__ if not hasattr(module, export)] == []


def test_every_other_module_is_private():
    def public_modules(package):
        yield package.__name__
        for module in pkgutil.iter_modules(getattr(package, "__path__", ())):
            if not module.name.startswith("_"):
                yield from public_modules(
                    importlib.import_module(f"{package.__name__}.{module.name}")
                )

    assert set(public_modules(promptwire)) == set(PUBLIC)
