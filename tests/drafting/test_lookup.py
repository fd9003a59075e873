from forerun.drafting.chain import Chain
from forerun.drafting.lookup import Lookup


def guesses(chain, tokens):
    return chain.propose(tokens, 99).tokens[1:]


def test_the_longest_match_wins_over_the_latest():
    assert guesses(Chain(Lookup(), 3), [1, 2, 3, 10, 11, 12, 9, 3, 20, 21, 1, 2, 3]) == [10, 11, 12]


def test_nothing_is_guessed_after_a_new_token():
    assert guesses(Chain(Lookup(), 3), [1, 2, 1, 7]) == []


def test_the_reply_is_searched_as_it_grows_and_a_loop_is_followed_round():
    chain = Chain(Lookup(), 7)
    assert guesses(chain, [1, 2, 5]) == []
    assert guesses(chain, [1, 2, 5, 6, 7, 5]) == [6, 7, 5, 6, 7, 5, 6]


def test_a_prediction_is_guessed_from_the_replys_first_token_and_not_past_its_end():
    assert guesses(Chain(Lookup([50, 51, 52]), 9), [1, 2, 50]) == [51, 52]


def test_after_an_edit_the_copy_goes_on_near_where_it_stood():
    prediction = [0, 77, *range(100, 130), 8, 0, 88, *range(200, 230), 0, 99]
    chain, reply = Chain(Lookup(prediction), 2), [1, *prediction[:32]]
    chain.propose(reply, 2)
    assert guesses(chain, [*reply, 9, 0]) == [88, 200]
