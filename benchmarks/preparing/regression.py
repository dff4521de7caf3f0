"""Tables whose label is a number."""

import shutil

import pandas as pd

from preparing.files import one, split, write_tables

MOST_ROWS = 4000
BIKE_CODES = {
    "season": dict(enumerate(["winter", "spring", "summer", "autumn"], 1)),
    "weekday": dict(enumerate(["sun", "mon", "tue", "wed", "thu", "fri", "sat"])),
    "weathersit": dict(enumerate(["clear", "mist", "light_rain", "heavy_rain"], 1)),
}
ABALONE_COLUMNS = (
    "sex length diameter height whole_weight shucked_weight viscera_weight shell_weight label"
)
SEASONS = {
    "spring_2004": ["03/2004", "04/2004", "05/2004"],
    "summer_2004": ["06/2004", "07/2004", "08/2004"],
    "autumn_2004": ["09/2004", "10/2004", "11/2004"],
    "winter_2005": ["12/2004", "01/2005", "02/2005"],
    "spring_2005": ["03/2005", "04/2005"],
}
BEIJING = "dingling_early dingling_late dongsi_early dongsi_late gucheng_early huairou_late"


def bikes(originals, out):
    table = pd.read_csv(one(originals, "hour.csv"))
    table = table.assign(**{name: table[name].map(codes) for name, codes in BIKE_CODES.items()})
    kept = table.loc[:, "season":"windspeed"].drop(columns="yr").assign(label=table["cnt"])
    years = split(kept, table["yr"], {"year_2011": [0], "year_2012": [1]})
    seasons = split(kept, table["season"], {"summer": ["summer"], "winter": ["winter"]})
    write_tables(out, years | seasons, MOST_ROWS)


def abalone(originals, out):
    table = pd.read_csv(one(originals, "abalone.data"), names=ABALONE_COLUMNS.split())
    sexes = table.pop("sex")
    domains = split(table, sexes, {"male": ["M"], "female": ["F"], "infant": ["I"]})
    write_tables(out, domains, MOST_ROWS)


def air_sensors(originals, out):
    table = pd.read_csv(one(originals, "AirQualityUCI.csv"), sep=";", decimal=",")
    kept = table.filter(regex=r"^(PT08.*|T|RH|AH)$").assign(label=table["CO(GT)"])
    kept = kept.mask(kept == -200).dropna()
    write_tables(out, split(kept, table.loc[kept.index, "Date"].str[3:], SEASONS), MOST_ROWS)


def beijing(originals, out):
    shutil.unpack_archive(one(originals, "PRSA2017_Data_*.zip"), originals)
    for name in BEIJING.split():
        station, period = name.split("_")
        table = pd.read_csv(one(originals, f"PRSA_Data_{station.title()}_*.csv"))
        table = table.dropna(subset="PM2.5")
        is_early = table["year"] * 100 + table["month"] < 201503
        kept = table[["month", "hour"]].join(table.loc[:, "SO2":"WSPM"])
        kept["label"] = table["PM2.5"]
        write_tables(out, {name: kept[is_early == (period == "early")]}, MOST_ROWS)


def parkinsons(originals, out):
    table = pd.read_csv(one(originals, "parkinsons_updrs.data"))
    kept = table.loc[:, "Jitter(%)":"PPE"].assign(label=table["total_UPDRS"])
    sexes = split(kept, table["sex"], {"men": [0], "women": [1]})
    ages = split(kept, table["age"] < 65, {"under_65": [True], "from_65": [False]})
    write_tables(out, sexes | ages, MOST_ROWS)


PREPARERS = {
    f"wild/regression/{one.__name__}": one
    for one in (bikes, abalone, air_sensors, beijing, parkinsons)
}
