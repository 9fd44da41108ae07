"""The built-in prompts: templates, and what fills their slots.

`{word}` is any word of the model's vocabulary, which makes prompts unlike each other, and teaches
the head to copy from them. Nothing here is the subject of a benchmark prompt.
"""


def _split(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split("|")]


# A slot's filler may have slots of its own. One that is listed twice is drawn twice as often.
SLOTS = {
    "prompt": _split("{code}|{code}|{code}|{code}|{prose}|{prose}|{prose}|{answer}|{answer}"),
    "code": _split(
        """Write a {language} function that {does}.|Write a {language} function that {does}.
        |Write a {language} script that {chore}.|Write a {language} program that {chore}.
        |Write a {language} class for {structure} with {method}, {method} and {method} methods.
        |Write a {language} class that keeps track of {things}, with methods to {method} and
        {method} them.|Implement {structure} in {language}.|Implement {algorithm} in {language}.
        |I need {language} code that {does}. Include an example.|Create a function called
        {method}_{word} that {does}.|Give me a {language} script that {chore}, with comments.
        |Write a {language} function that {does}, then write tests for it.|Show {algorithm} in
        {language} and explain the code.|Write a {language} class named {word} that {does}.
        |How do I write a {language} function that {does}?|Write a SQL query that lists {things}
        by {field} and {field}.|Write a JSON example of three {things} with a {field} and a
        {field}.|Write a {language} web route that returns {things} by {field}."""
    ),
    "prose": _split(
        """Tell a story about {someone} who {event}.|Write a short story about {someone} who
        {event} {when}.|Write a story that uses the words {word}, {word} and {word}.|Describe
        {ref} {when}.|Describe a day in the life of {someone} in {ref}.|Write a scene in which
        {someone} meets {someone} in {ref}.|Continue this tale: Once, in {ref}, there lived
        {someone} who {event}.|Write a letter from {someone} who {event}.|Write a poem about
        {word} and {ref}.|Write a travel diary entry about a visit to {ref} {when}.|Describe
        the sights and sounds of {ref}.|Write a blog post about {subject}.|Write an email to a
        colleague about {word}.|Tell me a story about {someone} and the {word}."""
    ),
    "answer": _split(
        """Explain {subject}.|Explain {subject} to a beginner, step by step.|Why does {subject}
        matter?|What is the difference between {word} and {word}?|What does "{word}" mean? Give
        examples.|List five facts about {subject}.|How is {subject} related to {subject}?|Give me
        advice on {subject}.|What is {number} times {number}? Show your work.|A shop has {number}
        {things} and gets {number} more. How many are there now? Think it through.|Compare
        {algorithm} with {algorithm}.|What are the pros and cons of {word}?"""
    ),
    "language": _split(
        """Python|Python|Python|Python|Python|Python|Python|Python|Python|Python|JavaScript
        |JavaScript|JavaScript|TypeScript|Java|C++|C|Go|Rust|Bash"""
    ),
    "does": _split(
        """sorts a list of {things} by {field}|finds the {things} with the highest {field}|removes
        duplicate {things} from a list|counts how many {things} share each {field}|computes the
        average {field} of some {things}|filters {things} by {field} and returns their {field}
        |parses {format} into {shape}|converts {shape} to {format}|checks whether a string is
        valid {format}|turns {shape} into {shape}|reverses {shape}|flattens {shape}|merges two
        lists of {things}|splits a list of {things} into chunks|finds the longest {word} in a
        text|checks whether a number is prime|returns the first n Fibonacci numbers|counts the
        words in a sentence|tests whether a string is a palindrome|calculates the {word} of a
        {word}|formats a {field} for display|retries a failed request|compares two {things} by
        {field}|picks {number} random {things}|replaces each {word} in a string|converts between
        units of {field}|builds an index of {things} by {field}|multiplies two matrices"""
    ),
    "chore": _split(
        """reads {things} from {format} and prints their {field}|downloads a page and lists its
        links|deletes old log files from a directory|backs up a folder to a zip archive|plots the
        {field} of {things}|sends an email about new {things}|stores {things} in a SQLite database
        |finds the largest files under a path|resizes every image in a directory|asks the user for
        a {field} and validates it|fetches {things} from an API and saves them as {format}|watches
        a file for changes|sorts files into subfolders by {field}|takes command-line arguments
        and {does}|searches text files for "{word}"|plays a guessing game|{does}"""
    ),
    "structure": _split(
        """a stack|a queue|a linked list|a binary search tree|a min-heap|a hash table|a trie|a
        graph|an LRU cache|a matrix|a deque|a priority queue|a bank account|a shopping cart|a
        timer|a rate limiter|an event emitter|a state machine|a fraction|a to-do list|a connection
        pool|a deck of cards|a {word} manager|a collection of {things}|a {word}"""
    ),
    "method": _split(
        """add|remove|get|set|insert|delete|find|update|clear|size|contains|save|load|reset|append
        |search|count|copy|merge|sort|list|validate|start|stop"""
    ),
    "algorithm": _split(
        """binary search|quicksort|merge sort|insertion sort|breadth-first search|depth-first search
        |Dijkstra's algorithm|edit distance|the knapsack problem|run-length encoding|a Caesar
        cipher|gradient descent|k-means|topological sort|the sieve of Eratosthenes|memoisation"""
    ),
    "things": _split(
        """users|books|products|students|employees|tasks|messages|songs|invoices|events|files|cars
        |recipes|tickets|movies|patients|flights|players|sensors|comments|cities|payments|{word}s"""
    ),
    "field": _split(
        """name|price|age|score|size|title|status|rating|category|weight|length|id|owner|address
        |priority|temperature|timestamp|colour|distance|year|type|email|{word}"""
    ),
    "format": _split(
        """JSON|CSV|XML|YAML|a URL|an IP address|a date string|a log line|a config file|Markdown
        |a phone number|a version string|a query string|Roman numerals|a hex colour"""
    ),
    "shape": _split(
        """a dictionary|a list of tuples|a nested list|a set|a string|a tree|an array of objects
        |a list of integers|a table"""
    ),
    "someone": _split(
        """an old baker|a young girl|a retired teacher|a lonely robot|a shepherd|a night nurse|a
        clockmaker|a shy boy|a detective|a gardener|a painter|a fox|a train driver|an astronaut|a
        librarian|a queen|a thief|a fisherman|a widow|a soldier|a student|a stray cat|a mapmaker
        |a beekeeper|a traveller|a {word} collector|a {word} seller"""
    ),
    "event": _split(
        """finds a hidden {word}|loses her {word}|receives a strange letter|returns home after many
        years|learns to {word}|makes an unlikely friend|must keep a secret|gets lost in {ref}
        |inherits a {word}|hears a voice in {ref}|wins a contest|builds a {word}|faces his
        greatest fear|discovers a door to {ref}|has one day left at work|dreams of {word}"""
    ),
    "ref": _split(
        """a mountain village|a crowded market|an old forest|a desert camp|a railway station|a
        small island|a ruined castle|a quiet library|a farm|a big city|a frozen lake|a cave|a
        garden|a lighthouse|a space station|a river valley|a museum|a kitchen|a beach|an empty
        school|the land of {word}"""
    ),
    "when": _split(
        """at dawn|at midnight|in winter|in the rain|on a hot afternoon|during a festival|in autumn
        |a century ago|in the far future|at sunset|in thick fog|in spring"""
    ),
    "subject": _split(
        """photosynthesis|inflation|the Roman Empire|vaccines|black holes|machine learning|sleep
        |volcanoes|democracy|electricity|the printing press|evolution|baking bread|the internet
        |climate change|learning a language|saving money|earthquakes|jazz|the human heart|chess
        |recycling|databases|gravity|job interviews|the history of {word}|{word}|{word}|{word}"""
    ),
    "number": [str(number) for number in range(2, 100)],
}
