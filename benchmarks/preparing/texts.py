"""Tables of text."""

import re

import pandas as pd
from sklearn import datasets

from preparing.files import every, one, write_tables

MOST_TEXTS, MOST_CHARACTERS = 2000, 1000
NEWSGROUPS = {
    "groups_a": "comp.graphics comp.sys.ibm.pc.hardware rec.autos rec.sport.baseball sci.crypt "
    "sci.med talk.politics.guns talk.religion.misc",
    "groups_b": "comp.sys.mac.hardware comp.windows.x rec.motorcycles rec.sport.hockey "
    "sci.electronics sci.space talk.politics.mideast talk.politics.misc",
}


def tidy(text):
    return " ".join(re.sub(r"\S+@\S+", "[email]", text).split())[:MOST_CHARACTERS]


def write_texts(out, name, labelled):
    table = pd.DataFrame([(tidy(text), label) for text, label in labelled], None, ["text", "label"])
    write_tables(out, {name: table[table["text"] != ""].drop_duplicates("text")}, MOST_TEXTS)


def spam(originals, out):
    lines = one(originals, "SMSSpamCollection").read_text("utf-8").strip().split("\n")
    write_texts(out, "sms", (line.split("\t", 1)[::-1] for line in lines))
    comments = pd.concat(map(pd.read_csv, every(originals, "Youtube*.csv")))
    labels = comments["CLASS"].map({0: "ham", 1: "spam"})
    write_texts(out, "youtube", zip(comments["CONTENT"], labels, strict=True))
    for name, mailbox in (("email", "enron1"), ("other_mailbox", "enron5")):
        mails = (
            (file.read_text("latin-1").removeprefix("Subject:"), file.parent.name)
            for file in every(originals, f"{mailbox}/*/*.txt")
        )
        write_texts(out, name, mails)


def newsgroups(originals, out):
    for name, groups in NEWSGROUPS.items():
        posts = datasets.fetch_20newsgroups(
            data_home=originals,
            subset="all",
            categories=groups.split(),
            remove=("headers", "footers", "quotes"),
        )
        topics = [posts.target_names[number].partition(".")[0] for number in posts.target]
        write_texts(out, name, zip(posts.data, topics, strict=True))


PREPARERS = {"wild/text/spam": spam, "wild/text/newsgroups": newsgroups}
