//! Finds the service that runs a container. Stopped behind its back, it would start it again.

use facts::text::Text;

use super::Details;
use crate::inspect::{Invocation, Sighting};
use crate::units::Service;
use crate::units::manager::UserManager;

pub struct Runner {
    pub unit: Text,
    /// False if it is only seen to stop the container.
    pub starts_it: bool,
}

/// `clients` are the runtimes' command lines that are running now.
pub fn running(
    sighting: &Sighting,
    details: &Details,
    services: &[(Text, Service)],
    clients: &[Invocation],
) -> Option<Runner> {
    let may_control = |it: &&Invocation| {
        it.has_dockers_group
            || UserManager::of(&it.unit).is_none_or(|(user, _)| user.0 == sighting.container.uid)
    };
    let clients = || clients.iter().filter(may_control);
    let monitoring = services.iter().find(|(_, it)| it.main == Some(sighting.monitor));
    let declared = services.iter().flat_map(|(unit, it)| {
        let commands = it.start_commands.iter().chain(&it.stop_commands);
        commands.map(|words| Invocation {
            unit: unit.clone(),
            words: words.clone(),
            directory: it.directory.clone(),
            has_dockers_group: false,
        })
    });
    let all: Vec<Invocation> =
        clients().cloned().chain(declared).filter(Invocation::is_of_a_runtime).collect();
    let by_name = || all.iter().filter(|it| names(it, &sighting.container.id, details));
    let starting = by_name().find(|it| has(it, &["run", "start", "up"]));
    // Two services may run one image.
    let by_image: Vec<&Invocation> =
        clients().filter(|it| runs_unnamed(it, &details.image)).collect();
    let by_image = by_image.first().copied().filter(|_| by_image.len() == 1);
    let starter = monitoring.map(|(unit, _)| unit).or(starting.or(by_image).map(|it| &it.unit));
    let unit = starter.or(by_name().next().map(|it| &it.unit))?.clone();
    Some(Runner { unit, starts_it: starter.is_some() })
}

fn has(command: &Invocation, words: &[&str]) -> bool {
    command.words.iter().any(|it| words.contains(&it.as_str()))
}

fn names(command: &Invocation, id: &Text, details: &Details) -> bool {
    if has(command, &["up", "down"]) {
        let has_file = has(command, &["-f", "--file"]);
        return details
            .project
            .iter()
            .any(|it| command.words.contains(it) || *it == command.directory && !has_file)
            || command.words.iter().any(|it| {
                has_file
                    && details
                        .project
                        .contains(&command.directory.as_path().join(it.as_path()).into())
                    && it.as_path().extension().is_some()
            });
    }
    let is_it = |word: &str| {
        word == details.name.as_str() || word.len() >= 12 && id.as_str().starts_with(word)
    };
    let words: Vec<&str> = command.words.iter().map(Text::as_str).collect();
    match has(command, &["run"]) {
        // Any other word may be an image or a network of that name. `ctr` takes it after the image.
        true => words.windows(2).any(|it| {
            (it[0] == "--name" || it[0] == details.image.as_str() && it[1] == id.as_str())
                && is_it(it[1])
                || it[1].strip_prefix("--name=").is_some_and(is_it)
        }),
        false => {
            has(command, &["start", "stop", "kill", "rm"])
                && !has(command, &["exec"])
                && words.into_iter().any(is_it)
        }
    }
}

fn runs_unnamed(command: &Invocation, image: &Text) -> bool {
    has(command, &["run"])
        && command.words.contains(image)
        && !command.words.iter().any(|it| it.as_str().starts_with("--name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_starts_or_stops_a_container_names_it() {
        let details = Details {
            name: "db".into(),
            image: "postgres".into(),
            project: vec!["/opt/shop".into(), "/opt/shop/prod.yml".into()],
            ..Details::default()
        };
        for (line, directory, expected) in [
            ("/usr/bin/docker run --rm --name db postgres", "/", true),
            ("docker run --name=db postgres", "/", true),
            ("docker start -a db", "/", true),
            ("podman stop 0123456789ab", "/", true),
            ("docker compose up -d", "/opt/shop", true),
            ("docker compose -f prod.yml down", "/opt/shop", true),
            ("docker-compose -f /opt/shop/prod.yml up", "/", true),
            ("docker compose -f test.yml up", "/opt/shop", false),
            ("docker compose up", "/opt/other", false),
            ("docker run --name web --link db nginx", "/", false),
            ("docker exec db rm /tmp/x", "/", false),
            ("docker logs -f db", "/", false),
        ] {
            let command = Invocation {
                unit: "a.service".into(),
                words: line.split(' ').map(Text::from).collect(),
                directory: directory.into(),
                has_dockers_group: false,
            };
            assert_eq!(names(&command, &"0123456789abcdef".into(), &details), expected, "{line}");
        }
    }
}
