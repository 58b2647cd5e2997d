//! Teams made from teams.

use sinew::{Error, Op, Source, Tag, Team};
use sinew_tests::{die, finish, peak_mebibytes, ranks, sinew};

fn world_ranks(team: &Team, world: &Team) -> sinew::Result<Vec<usize>> {
    let mut all = vec![0; team.size()];
    team.allgather(&[world.rank()], &mut all).map(|()| all)
}

#[test]
fn teams_are_ordered_by_key_or_by_list_at_any_depth() {
    ranks(7).run(|_, world| {
        let parity = world.split(world.rank() % 2, 100 - world.rank())?;
        let expected = [vec![6, 4, 2, 0], vec![5, 3, 1]];
        assert_eq!(world_ranks(&parity.duplicate()?, world)?, expected[world.rank() % 2]);
        let pair = parity.subset(&[2, 0])?;
        assert_eq!(pair.is_some(), [1, 2, 5, 6].contains(&world.rank()));
        let Some(pair) = pair else { return Ok(()) };
        assert_eq!(world_ranks(&pair, world)?, [[2, 6], [1, 5]][world.rank() % 2]);
        pair.send(1 - pair.rank(), 0, &[0u8])?;
        assert_eq!(pair.recv(Source::Any, 0, &mut [0u8])?.source, 1 - pair.rank());
        Ok(())
    });
}

#[test]
fn traffic_of_different_teams_never_mixes() {
    ranks(3).run(|_, world| {
        // Rank 2 has made more teams than the others, and one team is freed with a message unread.
        let alone = world.split(world.rank(), 0)?;
        (0..world.rank() / 2 * 5).try_for_each(|_| alone.duplicate().map(drop))?;
        let (next, freed) = ((world.rank() + 1) % 3, world.duplicate()?);
        freed.send(next, 0, &[9u8])?;
        drop(freed);
        let teams = [world.clone(), world.duplicate()?, world.duplicate()?];
        teams.iter().zip(0u8..).try_for_each(|(team, mark)| team.send(next, 0, &[mark]))?;
        for (mark, team) in teams.iter().enumerate().rev() {
            let (mut room, mut sum) = ([0u8], [0]);
            team.allreduce(&[mark], &mut sum, Op::Sum)?;
            team.recv(Source::Any, Tag::ANY, &mut room)?;
            assert_eq!((usize::from(room[0]), sum[0]), (mark, 3 * mark));
        }
        world.barrier()
    });
}

#[test]
#[ignore = "takes long"]
fn teams_are_made_and_freed_100_000_times_without_growth() {
    ranks(2).run(|_, world| {
        let cycle = |_| world.split(0, 1 - world.rank())?.barrier();
        (0..1000).try_for_each(cycle)?;
        let before = peak_mebibytes();
        (0..100_000).try_for_each(cycle)?;
        assert!(peak_mebibytes() <= before + 1);
        Ok(())
    });
}

#[test]
fn a_bad_list_is_refused_on_every_rank() {
    ranks(3).run(|_, world| {
        assert!(matches!(world.subset(&[0, 3]), Err(Error::Rank { rank: 3, .. })));
        assert!(world.subset(&[1, 1]).unwrap_err().to_string().contains("rank 1 is listed twice"));
        assert!(matches!(world.subset(&[world.rank() / 2]), Err(Error::Mismatch(_))));
        world.barrier()
    });
}

#[test]
fn a_death_fails_only_its_own_team() {
    ranks(4).losing(3).run(|_, world| {
        let half = world.split(world.rank() / 2, 0)?;
        match world.rank() {
            0 => half.recv(Source::Any, 0, &mut [0u8]).map(drop)?,
            1 => world
                .recv(3, 0, &mut [0u8])
                .map_or_else(|_| half.send(0, 0, &[0u8]), |_| panic!("it is dead"))?,
            2 => assert!(matches!(half.barrier(), Err(Error::PeerLost { rank: 3, .. }))),
            _ => die(),
        }
        Ok(())
    });
}

#[test]
fn check_passes_on_every_kind_of_team() {
    let mut check = sinew("check -n 7 --nodes 3 -d int16 -o sum -t world,half,odd_even,reverse");
    finish(&mut check).expect(0).says("passed, 0 failed");
    finish(&mut sinew("check -n 4 -c allgather -t half --corrupt 3"))
        .expect(1)
        .says("FAILED on rank 3");
}
