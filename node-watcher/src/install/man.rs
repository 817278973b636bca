//! The two man pages, from the command line's definition and from the keys.

use clap::{Arg, Command};
use roff::{Roff, bold, roman};

use crate::config::{DEFAULT_FILE, DEFAULT_SOCKET, KEYS};

const GUIDES: &str = "The guides are in /usr/share/doc/node-watcher, and in docs/ of the source.";

pub fn of_program(cli: &Command) -> String {
    let mut page = begin("node-watcher", "8", "hold a shutdown until the node's volumes are free");
    page.control("SH", ["SYNOPSIS"]).text([bold("node-watcher"), roman(" VERB [OPTIONS]")]);
    page.control("SH", ["DESCRIPTION"]);
    page.text([roman(format!("{}.", cli.get_about().cloned().unwrap_or_default()))]);
    page.control("SH", ["OPTIONS"]);
    cli.get_arguments().for_each(|it| argument(&mut page, it));
    page.control("SH", ["VERBS"]);
    verbs(&mut page, "", cli);
    page.control("SH", ["EXIT STATUS"]);
    item(&mut page, "0", "Success; for check, the volume is gone.");
    item(
        &mut page,
        "1",
        "Failure; for check, it is mounted or held; for doctor, the node is not protected.",
    );
    item(&mut page, "2", "A bad command line or configuration.");
    item(&mut page, "3", "For check and release, the verdict is unknown.");
    page.control("SH", ["FILES"]);
    item(&mut page, DEFAULT_FILE, "The configuration, with config.d/*.toml beside it.");
    item(
        &mut page,
        "/etc/node-watcher/environment",
        "Variables for the daemon, such as NOMAD_ADDR.",
    );
    item(
        &mut page,
        "/var/lib/node-watcher",
        "The fact log, its key, and the timelines of past drains.",
    );
    item(&mut page, DEFAULT_SOCKET, "The control socket.");
    end(page, "node-watcher.toml(5), logind.conf(5), systemd-inhibit(1)")
}

pub fn of_configuration() -> String {
    let mut page = begin("node-watcher.toml", "5", "configuration of node-watcher");
    page.control("SH", ["DESCRIPTION"]).text([roman(format!(
        "The daemon reads {DEFAULT_FILE}, then config.d/*.toml beside it in order of name. A later file \
         replaces a key's whole value. No file is needed, and an unknown key is an error. Durations need a \
         unit: 90s, 5 min, 1h30m. \"systemctl reload node-watcher\" applies a change."
    ))]);
    page.control("SH", ["KEYS"]);
    for section in KEYS.chunk_by(|a, b| a.section == b.section) {
        page.control("SS", [format!("[{}]", section[0].section).as_str()]);
        for key in section {
            let (default, meaning) = key.described().unwrap_or_default();
            let default = if default.is_empty() { "none" } else { &default };
            item(&mut page, key.field, &format!("{meaning} Default: {default}."));
        }
    }
    end(page, "node-watcher(8)")
}

fn verbs(page: &mut Roff, above: &str, command: &Command) {
    for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
        let name = format!("{above}{}", verb.get_name());
        page.control("SS", [name.as_str()]);
        page.text([roman(format!("{}.", verb.get_about().cloned().unwrap_or_default()))]);
        verb.get_arguments().filter(|it| !it.is_hide_set()).for_each(|it| argument(page, it));
        verbs(page, &format!("{name} "), verb);
    }
}

fn argument(page: &mut Roff, argument: &Arg) {
    let value = argument
        .get_value_names()
        .and_then(<[_]>::first)
        .filter(|_| argument.get_action().takes_values());
    let flag = argument.get_long().map(|long| format!("--{long}"));
    let words: Vec<String> = flag.into_iter().chain(value.map(ToString::to_string)).collect();
    let defaults =
        argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display()));
    let help = argument.get_help().cloned().unwrap_or_default();
    item(page, &words.join(" "), &format!("{help}{}", defaults.collect::<String>()));
}

fn item(page: &mut Roff, name: &str, text: &str) {
    page.control("TP", []).text([bold(name)]).text([roman(text)]);
}

fn begin(name: &str, section: &str, purpose: &str) -> Roff {
    let mut page = Roff::new();
    let source = format!("node-watcher {}", env!("CARGO_PKG_VERSION"));
    page.control("TH", [name.to_uppercase().as_str(), section, "\"\"", &source]);
    // Long names and paths leave justified lines no place to break.
    page.control("ad", ["l"]).control("nh", []);
    page.control("SH", ["NAME"]).text([roman(format!("{name} - {purpose}"))]);
    page
}

fn end(mut page: Roff, others: &str) -> String {
    page.control("SH", ["SEE ALSO"]).text([roman(others)]).control("PP", []).text([roman(GUIDES)]);
    page.render()
}
