"""Real LangChain and smolagents, each called in one line."""

import pytest
from support.models import SMOLLM
from support.programs import by_function, profile_of_code
from support.tools import library

pytestmark = [pytest.mark.engine, pytest.mark.model, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("call", ["chain.invoke('Where?')", "run(chain.ainvoke('Where?'))"])
def test_a_chain_names_the_retrieval_on_its_pool_and_has_a_row_for_each_model(call):
    library("langchain_huggingface")
    pipelines = library("support.pipelines")
    chain = pipelines.retrieval_chain(200)
    profile = profile_of_code(call, chain=chain, run=library("asyncio").run)
    assert "`retrieve` took the most time" in repr(profile)
    embedder, generator = profile.models.to_dict("records")
    assert (embedder["model"], embedder["requests"]) == (pipelines.MINILM, 0)
    assert generator["output_tokens"] == pipelines.NEW_TOKENS
    functions = profile.functions
    embedding_s = functions[functions.function.str.endswith("BertModel.forward")].duration_s.sum()
    assert embedding_s == pytest.approx(embedder["duration_s"], rel=0.15)
    assert by_function(profile, "output_tokens")["GenerationMixin.generate"] == pipelines.NEW_TOKENS
    assert len(functions) < 25
    assert functions.self_s[0] < 0.05 * functions.duration_s[0]


def test_an_agent_has_a_row_for_each_turn_and_is_told_what_it_computed_again():
    smolagents = library("smolagents")
    model = smolagents.TransformersModel(SMOLLM, max_new_tokens=6, torch_dtype="float32")
    # It is given no tools, and a tool-calling agent runs no code that the model writes.
    agent = smolagents.ToolCallingAgent([], model, max_steps=2, verbosity_level=-1)
    profile = profile_of_code("agent.run('What is six times seven?')", agent=agent)
    first, second = profile.requests.to_dict("records")[:2]
    usage = [step.token_usage for step in agent.memory.steps[1:3]]
    assert [first["prompt_tokens"], second["prompt_tokens"]] == [u.input_tokens for u in usage]
    assert first["repeated_tokens"] == 0
    assert first["prompt_tokens"] - 8 <= second["repeated_tokens"] < second["prompt_tokens"]
    assert "repeated_prefill" in dict(profile.findings)
    assert "Tokens computed again" in repr(profile)
    assert by_function(profile, "share_pct")["MultiStepAgent.run"] > 95
