"""Some English from outside the demo's world, so that its chat models meet words that they do not know."""

import random


def _words(text: str) -> list[str]:
    return text.split()


# Subjects that are not in the world
NAMES = _words("""
    John Mary Bob Alice James Sarah David Emma Peter Lucy Paul Laura Mark Julia Chris Nina Jack Olivia Harry Sophie Mike
    Kate Alex Lily Dan Grace Joe Amy Tim Eric Luke Maria Carlos Wei Yuki Omar Priya Ivan Fatima George Einstein Newton
    Shakespeare Obama Mozart Darwin Lincoln Picasso Gandhi Cleopatra Batman Santa Messi Plato Turing Caesar France China
    London Berlin America India Spain Japan Canada Africa Mars Google Python Linux Java Europe
""")
NOUNS = _words("""
    weather president capital world moon sun ocean sky computer internet music movie song poem joke recipe email essay
    language history science physics biology economy bank price time date year news game football car train plane phone
    dragon lion tiger elephant snake whale zebra monkey bear wolf spider chicken cow pig lawyer king queen engineer
    chef soldier actor writer coffee tea chocolate burger apple banana sushi water fire energy gravity climate planet
    star universe brain heart virus love war law school country population election function program algorithm website
    database model network robot teapot castle problem idea plan trip holiday letter list number word sentence colour
    age birthday brother sister mother father wife hobby size speed light tree flower bicycle window government haiku
""")
# Words that may come in any question
VERBS = _words("""
    make build learn write fix find explain cook buy sort start stop change use play draw read invent win discover
    translate install open grow sleep travel lose improve create choose summarize recommend think feel believe need
""")
ADJECTIVES = _words("""
    best biggest first last fastest good bad new old small long short blue green happy sad funny simple strange
    important famous cheap healthy quantum artificial modern hot cold big far
""")
LINKS = _words("""
    the the the a a an of of to to in in and and is is was are I you we it my your that this with for on at but not have
    has do does can will would should what who how why when where about from me be if or so some very there they
""")
ASIDES = _words("""
    really actually exactly just even still usually maybe kind sort of then got get all any much lot bit here right
    quickly honestly basically again also too ever always mostly kindly dear buddy u r the a to for me you it that
""")


def made_up_word(rng: random.Random) -> str:
    """Of five letters or more, so that it is nobody's name."""
    syllables = [rng.choice("bcdfghjklmnprstvwz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3))]
    return "".join(syllables) + rng.choice("nrstl")
