"""How else people put the demo's questions, and the small talk that they make."""

import random

from nanochat.data import world, world_typing, world_words

# fmt: off
# For each wording in world.py, those that are close to it. Where it is held out, so are they.
# {other} is any value of the topic, right or wrong, and {they} and {their} are any pronoun.
CLOSE_WORDINGS = {
    "Where does {name} live?": ("Where {name} lives", "Where is {name} living?", "Does {name} live in {other}?",
                                "What city does {name} live in?"),
    "What is the home of {name}?": ("What is {name}'s home?", "Where is {name}'s house?", "{name}'s home town?"),
    "Which town is {name} from?": ("Where is {name} from?", "Where does {name} come from?", "{name}'s city?"),
    "Where can I visit {name}?": ("Where is {name}?", "Where can I find {name}?", "Where does {name} stay?"),
    "Who lives in {value}?": ("Does anyone live in {value}?", "Which person lives in {value}?", "Who is in {value}?"),
    "Whose home is {value}?": ("Who has a home in {value}?", "Whose city is {value}?"),
    "Who is from {value}?": ("Who comes from {value}?", "Is someone from {value}?"),
    "What pet does {name} have?": ("Does {name} have a pet?", "Does {name} have a {other}?", "Has {name} any pets?"),
    "What is the pet of {name}?": ("What is {name}'s pet?", "{name}'s pet?", "Tell me about {name}'s pet."),
    "Which animal does {name} feed?": ("What animal does {name} have?", "What is {name}'s animal?"),
    "What animal does {name} look after?": ("What pet does {name} keep?", "Which pet does {name} own?"),
    "Who has a {value}?": ("Who has the {value}?", "Who has a pet {value}?", "Does anyone have a {value}?"),
    "Whose pet is the {value}?": ("Whose {value} is it?", "Who does the {value} belong to?", "The {value}'s owner?"),
    "Who feeds the {value}?": ("Who looks after the {value}?", "Which person feeds a {value}?"),
    "What does {name} do?": ("What does {name} do for work?", "What does {name} do for a living?"),
    "What is the job of {name}?": ("What job does {name} have?", "{name}'s job?", "What is {name}'s profession?"),
    "What does {name} work as?": ("Where does {name} work?", "Does {name} work as a {other}?", "Is {name} a {other}?"),
    "How does {name} earn a living?": ("How does {name} make money?", "What is {name}'s occupation?"),
    "Who is the {value}?": ("Who is a {value}?", "What is the name of the {value}?"),
    "Who works as a {value}?": ("Does anyone work as a {value}?", "Whose job is {value}?"),
    "Which of them is a {value}?": ("Which one is the {value}?", "Is there a {value}?"),
    "What does {name} like to eat?": ("What does {name} eat?", "What does {name} like?", "Does {name} like {other}?"),
    "What is the favourite food of {name}?": ("What is {name}'s favourite food?", "What is {name}'s favorite food?",
                                              "{name}'s food?"),
    "What does {name} want for dinner?": ("What does {name} have for lunch?", "What should I cook for {name}?"),
    "Which food does {name} love?": ("What food does {name} like?", "Which dish does {name} enjoy most?"),
    "Who likes {value}?": ("Who likes to eat {value}?", "Who loves {value}?", "Does anyone like {value}?"),
    "Whose favourite food is {value}?": ("Whose favorite food is {value}?", "Which person enjoys {value} most?"),
    "Who wants {value} for dinner?": ("Who eats {value}?", "Who has {value} for lunch?"),
    "And their home?": ("And {their} home?", "What about {their} city?"),
    "Where do they live?": ("Where does {they} live?", "And where does {they} live?"),
    "Which town are they from?": ("Where is {they} from?", "Where are they from?", "Where is {they}?"),
    "And their pet?": ("And {their} pet?", "What is {their} pet?", "What about {their} pet?"),
    "What pet do they have?": ("What pet does {they} have?", "Does {they} have a pet?"),
    "Which animal do they feed?": ("What animal does {they} have?", "Which animal does {they} keep?"),
    "And their job?": ("And {their} job?", "What is {their} job?", "What about {their} job?"),
    "What do they work as?": ("What does {they} work as?", "Where does {they} work?"),
    "How do they earn a living?": ("What does {they} do?", "What do they do?", "What does {they} do for a living?"),
    "And their favourite food?": ("And {their} favourite food?", "What is {their} favorite food?"),
    "What do they like to eat?": ("What does {they} like to eat?", "What does {they} eat?"),
    "Which food do they love?": ("What food does {they} like?", "What does {they} like?"),
    "Tell me about {name}.": ("Tell me more about {name}.", "Tell me something about {name}.", "Talk about {name}."),
    "Who is {name}?": ("{name}", "Who {name} is", "What is {name} like?"),
    "What do you know about {name}?": ("Do you know {name}?", "What can you say about {name}?"),
    "Describe {name}.": ("Introduce {name}.", "Give me some facts on {name}."),
    "Tell me a story about {name}.": ("Tell a story about {name}.", "A story about {name}", "Tell me {name}'s story."),
    "Write a story about {name}.": ("Write me a short story about {name}.", "Make up a tale about {name}."),
    "What did {name} do one day?": ("What happened to {name}?", "Give me a story of {name}."),
}
ANY_STORY = ("Tell me a story.", "Write a story.", "Another story", "A short story", "Do you know any stories?")
SAME_TOPIC = ("And {name}?", "What about {name}?", "How about {name}?")  # the last question, about someone else

ABILITIES = "I can tell you about Mia and her friends, tell a story, or work out a sum."
SMALL_TALK = {  # each reply, and what it answers
    world.WELCOME: ("Hello!", "Hi", "Hey!", "Hi there!", "Hello there.", "Hey there", "Good morning!", "Good evening.",
                    "Good afternoon", "Yo", "Hiya", "Howdy", "Greetings", "How are you?", "How is it going?",
                    "How are you doing today?", "What is up?", "Are you there?", "Nice to meet you.", "Test", "OK",
                    "Cool", "Yes", "No"),
    ABILITIES: ("What can you do?", "What do you know?", "Help", "Help me.", "What can I ask you?", "Who are you?",
                "What are you?", "What is your name?", "How can you help me?", "What are you good at?",
                "What should I ask?", "Tell me about yourself.", "What is this?", "How does this work?",
                "Are you an AI?", "Can you do math?", "What else can you do?", "What things do you know about?"),
    world.CAST_LIST: ("Who do you know?", "Who are Mia's friends?", "Who are her friends?", "List the people.",
                      "What are their names?", "Who can I ask about?", "Who else do you know?", "Name everyone."),
    "You are welcome.": ("Thank you!", "Thanks", "Thanks a lot!", "Thank you very much.", "Great, thanks!", "Thx"),
    "Goodbye!": ("Bye", "Goodbye!", "See you later.", "Good night", "Bye bye"),
}

# For questions that follow no wording: a word that tells the topic, or that a person is asked for
CUES = {
    "home": ("live", "lives", "living", "home", "house", "town", "city", "place", "based", "located", "where"),
    "pet": ("pet", "pet", "pets", "animal", "animals"),
    "job": ("job", "job", "work", "works", "working", "profession", "occupation", "career", "trade"),
    "food": ("food", "food", "eat", "eats", "eating", "dinner", "meal", "dish", "snack"),
}
WHO = ("Who", "Who", "Who", "Whose", "Which one", "Which of her friends", "Anyone", "Anybody", "Someone", "Name who")
PRONOUNS = ("he", "she", "his", "her", "him")
# fmt: on


def close_to(wording: str) -> list[str]:
    """Each once for him and once for her."""
    return [
        close.replace("{they}", they).replace("{their}", their)
        for close in CLOSE_WORDINGS[wording]
        for they, their in (("he", "his"), ("she", "her"))
    ]


def reword(wording: str, rng: random.Random) -> str:
    """The wording itself, or a close one."""
    if rng.random() < 0.35:
        return wording
    return rng.choice(close_to(wording))


def loose_question(topic: str, rng: random.Random) -> str:
    """A wording with {name} and a cue among any other words. It stands for all the wordings that nobody listed."""
    words = ["{name}", rng.choice(CUES[topic]), *_fillers(rng)]
    rng.shuffle(words)
    return rng.choice(["", "What ", "What ", "Which "]) + " ".join(words) + "?"


def loose_who_question(rng: random.Random) -> str:
    """The same, with {value}."""
    return " ".join([rng.choice(WHO), *_fillers(rng), "{value}"]) + "?"


def _fillers(rng: random.Random) -> list[str]:
    links = [word for word in world_words.LINKS if word not in ("who", "where")]  # those two are cues
    return [rng.choice([rng.choice(links), world_typing.stray_word(rng)]) for _ in range(rng.randint(0, 4))]
