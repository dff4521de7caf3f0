"""Tables with classes."""

import pandas as pd
from sklearn import datasets

from preparing.files import one, some, split, write_tables

MOST_ROWS, MOST_WITH_SITES, MOST_A_BATCH = 5000, 4000, 400
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal label"
HEART_CODES = {
    "sex": {0: "female", 1: "male"},
    "cp": {1: "typical", 2: "atypical", 3: "non-anginal", 4: "asymptomatic"},
    "restecg": {0: "normal", 1: "st-t", 2: "hypertrophy"},
    "slope": {1: "up", 2: "flat", 3: "down"},
    "thal": {3: "normal", 6: "fixed", 7: "reversible"},
    "label": {0: "healthy"} | dict.fromkeys(range(1, 5), "disease"),
}
HOSPITALS = {
    "cleveland": "cleveland",
    "hungary": "hungarian",
    "long_beach": "va",
    "switzerland": "switzerland",
}
ADULT_COLUMNS = (
    "age workclass weight education years marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country label"
)
STATIONS = "adelaide alicesprings brisbane cairns darwin hobart melbourne mildura perth sydney"
COVER_COLUMNS = (
    "Elevation Aspect Slope Horizontal_Distance_To_Hydrology Vertical_Distance_To_Hydrology "
    "Horizontal_Distance_To_Roadways Hillshade_9am Hillshade_Noon Hillshade_3pm "
    "Horizontal_Distance_To_Fire_Points"
)
TREES = "spruce_fir lodgepole_pine ponderosa_pine cottonwood aspen douglas_fir krummholz"
BALANCED_COVER_ROWS = 15_120
DIED_OR_HOSPICE = [11, 13, 14, 19, 20, 21]
ADMISSIONS = {"referral": [1, 2, 3], "emergency": [7], "transfer": [4, 5, 6, 10, 22, 25]}
OFFICE_DAYS = {"feb_02_04": "datatest", "feb_04_10": "datatraining", "feb_11_18": "datatest2"}


def heart(originals, out):
    domains = {}
    for name, file in HOSPITALS.items():
        path = one(originals, f"processed.{file}.data")
        table = pd.read_csv(path, names=HEART_COLUMNS.split(), na_values="?")
        unmeasured = {name: table[name].mask(table[name] == 0) for name in ("chol", "trestbps")}
        words = {column: table[column].map(codes) for column, codes in HEART_CODES.items()}
        domains[name] = table.assign(**unmeasured, **words)
    write_tables(out, domains, MOST_ROWS)


def adult(originals, out):
    table = pd.read_csv(
        one(originals, "adult.data"),
        names=ADULT_COLUMNS.split(),
        skipinitialspace=True,
        na_values="?",
    )
    table["label"] = table["label"].map({">50K": "over_50k", "<=50K": "up_to_50k"})
    levels = {"school": range(10), "college": range(10, 13), "degree": range(13, 17)}
    kept = table.drop(columns=["weight", "education", "years"])
    write_tables(out, split(kept, table["years"], levels), MOST_ROWS)


def weather(originals):
    table = pd.read_csv(one(originals, "weatherAUS.csv")).dropna(subset="RainTomorrow")
    kept = table.loc[:, "MinTemp":"RainToday"]  # RISK_MM, which follows, is tomorrow's rain.
    labels = table["RainTomorrow"].map({"Yes": "rain", "No": "dry"})
    return kept.assign(label=labels), table["Location"].str.lower()


def rain(originals, out):
    table, stations = weather(originals)
    wanted = ("alicesprings", "darwin", "melbourne", "perth", "sydney")
    write_tables(out, {name: table[stations == name] for name in wanted}, MOST_ROWS)


def rain_sites(originals, out):
    table, stations = weather(originals)
    table.insert(0, "site", stations)
    for name in ("darwin", "alicesprings", "hobart"):
        sites = {name: [name], f"without_{name}": set(STATIONS.split()) - {name}}
        write_tables(out, split(table, stations, sites), MOST_WITH_SITES)


def readmission(originals, out):
    table = pd.read_csv(
        one(originals, "diabetic_data.csv"), na_values="?", keep_default_na=False, low_memory=False
    )
    table = table.sort_values("encounter_id").drop_duplicates("patient_nbr")
    table = table[~table["discharge_disposition_id"].isin(DIED_OR_HOSPICE)]
    unused = ["admission_type_id", "admission_source_id", "examide", "citoglipton"]
    kept = table.loc[:, "race":"diabetesMed"].drop(columns=unused)
    kept = kept.replace({name: {"None": "not tested"} for name in ("max_glu_serum", "A1Cresult")})
    kept["discharge_disposition_id"] = "code_" + kept["discharge_disposition_id"].astype(str)
    is_soon = table["readmitted"] == "<30"
    kept["label"] = is_soon.map({True: "within_30_days", False: "later_or_never"})
    write_tables(out, split(kept, table["admission_source_id"], ADMISSIONS), MOST_ROWS)


def electricity(originals, out):
    table = datasets.fetch_openml(data_id=151, as_frame=True, data_home=originals).frame
    kept = table.loc[:, "period":"transfer"].assign(label=table["class"].str.lower())
    thirds = pd.Series(range(len(kept)), kept.index) * 3 // len(kept)
    write_tables(out, split(kept, thirds, {"early": [0], "middle": [1], "late": [2]}), MOST_ROWS)


def covertype(originals, out):
    raw = pd.read_csv(one(originals, "covtype.data.gz"), header=None, nrows=BALANCED_COVER_ROWS)
    table = raw.iloc[:, :10].set_axis(COVER_COLUMNS.split(), axis=1)
    table["Soil_Type"] = [f"soil_{number - 13}" for number in raw.iloc[:, 14:54].idxmax(axis=1)]
    table["label"] = raw[54].map(dict(enumerate(TREES.split(), 1)))
    areas = {"rawah": [10], "neota": [11], "comanche": [12]}
    write_tables(out, split(table, raw.iloc[:, 10:14].idxmax(axis=1), areas), MOST_ROWS)


def occupancy(originals, out):
    for name, file in OFFICE_DAYS.items():
        table = pd.read_csv(one(originals, f"{file}.txt")).drop(columns="date")
        table["label"] = table.pop("Occupancy").map({0: "empty", 1: "occupied"})
        write_tables(out, {name: table}, MOST_ROWS)


def mice(originals, out):
    table = pd.read_excel(one(originals, "Data_Cortex_Nuclear.xls*"), engine="calamine")
    labels = table["Genotype"].map({"Control": "control", "Ts65Dn": "trisomic"})
    kept = table.filter(regex="_N$").assign(label=labels)
    drugs = split(kept, table["Treatment"], {"saline": ["Saline"], "memantine": ["Memantine"]})
    orders = split(kept, table["Behavior"], {"context_shock": ["C/S"], "shock_context": ["S/C"]})
    write_tables(out, drugs | orders, MOST_ROWS)


def gas_batch(originals, number, columns, prefix):
    path = one(originals, f"batch{number}.dat")
    rows, labels = datasets.load_svmlight_file(str(path), n_features=128, zero_based=False)
    names = [f"{prefix}{label:.0f}" for label in labels]
    return pd.DataFrame(rows.toarray(), columns=columns).assign(label=names)


def gas(originals, out):
    columns = [f"f{number}" for number in range(128)]
    for number in range(1, 7):
        batch = gas_batch(originals, number, columns, "gas")
        batch.to_csv(out / f"batch{number}.csv", index=False)


def gas_sites(originals, out):
    columns = [f"sensor_{sensor}_{part}" for sensor in range(1, 17) for part in range(1, 9)]
    batches = {}
    for number in (1, 2, 3, 4, 5, 6, 8, 9):
        batches[name := f"batch_{number}"] = gas_batch(originals, number, columns, "gas_")
        batches[name].insert(0, "site", name)
    for name in ("batch_2", "batch_6", "batch_9"):
        others = [batch for other, batch in batches.items() if other != name]
        pooled = pd.concat(batch.iloc[some(len(batch), MOST_A_BATCH)] for batch in others)
        write_tables(out, {name: batches[name], f"without_{name}": pooled}, MOST_WITH_SITES)


PREPARERS = {
    f"wild/tables/{one.__name__}": one
    for one in (heart, adult, rain, readmission, electricity, covertype, occupancy, mice)
} | {"gas": gas, "wild/sites/gas": gas_sites, "wild/sites/rain": rain_sites}
